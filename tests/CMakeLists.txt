find_package(GTest REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Testing.cmake)

# Tests spend their time in the library, and compile several times faster unoptimized.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-O0>")

sw_add_subdirectories(support conformance)
