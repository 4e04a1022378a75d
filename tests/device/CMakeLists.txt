sw_add_test(device_test SOURCES host_device_test.cpp placement_test.cpp ../base/log_test.cpp
                                ../base/settings_test.cpp)
