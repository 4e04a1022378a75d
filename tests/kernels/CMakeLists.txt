sw_add_test(kernels_test SOURCES cpu_test.cpp)
