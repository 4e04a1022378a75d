# The examples and the perf binaries, run as their users run them.
if(NOT SHARDWIRE_PROGRAMS)
  return()
endif()

sw_add_test(programs_test
  SOURCES demo_test.cpp perf_test.cpp tensor_parallel_test.cpp
          ${PROJECT_SOURCE_DIR}/examples/byte_lm/network.c
          ${PROJECT_SOURCE_DIR}/perf/collectives/case.cpp
          ${PROJECT_SOURCE_DIR}/perf/collectives/values.cpp
  LABELS programs)
set_source_files_properties(${PROJECT_SOURCE_DIR}/examples/byte_lm/network.c
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(programs_test PRIVATE PROJECT_FOLDER="${PROJECT_SOURCE_DIR}"
                                                 BUILD_FOLDER="${PROJECT_BINARY_DIR}")
add_dependencies(programs_test byte_lm collectives_perf offload_perf tensor_parallel)
