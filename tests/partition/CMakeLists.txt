sw_add_test(partition_test SOURCES layout_test.cpp WHOLE)
