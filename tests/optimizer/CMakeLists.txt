sw_add_test(optimizer_test SOURCES plan_test.cpp WHOLE)
