find_package(GTest REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Testing.cmake)

# Tests spend their time in the library, and compile several times faster unoptimized.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-O0>")

add_link_options(LINKER:--unresolved-symbols=ignore-all)
add_subdirectory(support)
add_subdirectory(conformance)
file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER suites EXCLUDE REGEX "/(support|conformance)/CMakeLists.txt$")
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()
