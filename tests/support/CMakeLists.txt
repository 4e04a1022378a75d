add_library(test_support STATIC main.cpp process.cpp ranks.cpp status.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(test_support SYSTEM PUBLIC ${RAPIDCHECK_INCLUDE_DIR})
target_link_libraries(test_support PUBLIC GTest::gtest ${RAPIDCHECK_LIBRARY} shardwire_core)
target_precompile_headers(test_support PRIVATE <gtest/gtest.h> <algorithm> <chrono> <cmath>
                                               <functional> <random> <thread>)

sw_add_test(support_test SOURCES leak_check_test.cpp process_test.cpp)
add_library(thread_storage MODULE thread_storage.cpp)
set_target_properties(thread_storage PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                ${CMAKE_CURRENT_BINARY_DIR})
set_property(SOURCE leak_check_test.cpp PROPERTY COMPILE_DEFINITIONS
             THREAD_STORAGE_LIBRARY="$<TARGET_FILE:thread_storage>")
add_dependencies(support_test thread_storage)
