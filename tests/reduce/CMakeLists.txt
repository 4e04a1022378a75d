sw_add_test(reduce_test SOURCES schedule_test.cpp WHOLE)
