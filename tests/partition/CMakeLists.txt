sw_add_test(partition_test SOURCES pool_test.cpp WHOLE)
