find_path(RAPIDCHECK_INCLUDE_DIR rapidcheck.h REQUIRED)
find_library(RAPIDCHECK_LIBRARY rapidcheck REQUIRED)

add_library(test_support STATIC main.cpp process.cpp ranks.cpp status.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(test_support SYSTEM PUBLIC ${RAPIDCHECK_INCLUDE_DIR})
target_link_libraries(test_support PUBLIC GTest::gtest ${RAPIDCHECK_LIBRARY} shardwire_core)
if(SHARDWIRE_SANITIZE)
  target_precompile_headers(test_support PRIVATE <gtest/gtest.h> <algorithm> <chrono> <cmath>
                                                 <functional> <random> <thread>)
endif()

sw_add_test(support_test SOURCES process_test.cpp)
