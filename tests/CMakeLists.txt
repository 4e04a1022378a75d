find_package(GTest QUIET)
find_path(RAPIDCHECK_INCLUDE_DIR rapidcheck.h)
find_library(RAPIDCHECK_LIBRARY rapidcheck)
if(NOT GTest_FOUND OR NOT RAPIDCHECK_INCLUDE_DIR OR NOT RAPIDCHECK_LIBRARY
   OR (SHARDWIRE_PROGRAMS AND NOT TARGET collectives_perf))
  message(FATAL_ERROR "The tests need GoogleTest, RapidCheck and CLI11. Install libgtest-dev, "
                      "librapidcheck-dev and libcli11-dev, or configure with -DSHARDWIRE_TESTS=OFF")
endif()
include(${PROJECT_SOURCE_DIR}/cmake/Testing.cmake)

# Tests spend their time in the library, and compile several times faster unoptimized.
add_compile_options(-O0)

sw_add_subdirectories(support conformance)
