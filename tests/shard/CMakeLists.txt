sw_add_test(shard_test SOURCES assignment_test.cpp map_test.cpp model_test.cpp WHOLE)
