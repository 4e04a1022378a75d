sw_add_test(shard_test SOURCES map_test.cpp model_test.cpp WHOLE)
