add_library(perf_bench STATIC backend.cpp bench.cpp case.cpp values.cpp)
target_include_directories(perf_bench PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(perf_bench PUBLIC shardwire)
if(TARGET perf_cuda)
  target_link_libraries(perf_bench PUBLIC perf_cuda)
else()
  target_sources(perf_bench PRIVATE no_cuda.cpp)
endif()

add_library(perf_sweep STATIC environment.cpp options.cpp report.cpp sweep.cpp)
target_link_libraries(perf_sweep PUBLIC perf_bench
                      PRIVATE local_ranks CLI11::CLI11 shardwire_json)
# CLI11 and nlohmann/json take three times as long to compile with optimization.
set_source_files_properties(options.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_custom_target(collectives_perf)
foreach(collective all_gather reduce_scatter all_reduce broadcast reduce gather scatter alltoall
                   alltoallv sendrecv)
  add_executable(${collective}_perf main.cpp)
  target_compile_definitions(${collective}_perf PRIVATE SHARDWIRE_PERF_COLLECTIVE=${collective})
  target_link_libraries(${collective}_perf PRIVATE perf_sweep)
  add_dependencies(collectives_perf ${collective}_perf)
endforeach()
