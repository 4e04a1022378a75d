# sw_add_test(<target> SOURCES <file>... [LIBRARIES <library>...] [HARDWARE <library>...] ...)
#
# Builds build/tests/bin/<target> with GoogleTest, RapidCheck, tests/support and the library's
# archive. HARDWARE replaces the CUDA runtime and kernels. Other arguments go to sw_run_tests.
function(sw_add_test target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WHOLE" "NAME;FILTER;TIMEOUT"
                        "SOURCES;LIBRARIES;HARDWARE;LABELS;ENVIRONMENT")
  if(NOT arg_HARDWARE)
    set(arg_HARDWARE shardwire_hardware)
  endif()
  add_executable(${target} ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES} test_support shardwire_core
                                          ${arg_HARDWARE})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                             ${PROJECT_BINARY_DIR}/tests/bin)
  sw_reuse_test_headers(${target})
  sw_run_tests(${target} ${ARGN})
endfunction()

# A precompiled header only fits a file that is compiled as it was.
function(sw_reuse_test_headers target)
  target_precompile_headers(${target} REUSE_FROM test_support)
  target_compile_options(${target} PRIVATE -fPIC)
  if(SHARDWIRE_UNITY)
    sw_join_sources(${target})
  endif()
endfunction()

# sw_run_tests(<target> [NAME <prefix>] [LABELS <label>...] [ENVIRONMENT <name=value>...]
#              [FILTER <gtest filter>] [TIMEOUT <seconds>] [WHOLE])
#
# Gives ctest each test of a binary as <prefix>/<Suite>.<Test>, or with WHOLE all of them as one.
# Suites whose name starts with Large get the label `large`; WHOLE leaves them out.
function(sw_run_tests target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WHOLE" "NAME;FILTER;TIMEOUT"
                        "SOURCES;LIBRARIES;HARDWARE;LABELS;ENVIRONMENT")
  if(NOT arg_NAME)
    string(REGEX REPLACE "_tests?$" "" arg_NAME ${target})
  endif()
  if(NOT arg_FILTER)
    set(arg_FILTER *)
  endif()
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 300)
  endif()
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${arg_NAME}.tests.cmake)
  file(GENERATE OUTPUT ${script} CONTENT "
set(binary [[$<TARGET_FILE:${target}>]])
set(prefix [[${arg_NAME}]])
set(filter [[${arg_FILTER}]])
set(labels [[${arg_LABELS}]])
set(environment [[${arg_ENVIRONMENT}]])
set(timeout ${arg_TIMEOUT})
set(whole ${arg_WHOLE})
include([[${PROJECT_SOURCE_DIR}/cmake/DiscoverTests.cmake]])
")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()
