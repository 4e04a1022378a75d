add_library(perf_bench STATIC backend.cpp bench.cpp case.cpp)
target_include_directories(perf_bench PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(perf_bench PUBLIC shardwire)
if(TARGET perf_cuda)
  target_link_libraries(perf_bench PUBLIC perf_cuda)
else()
  target_sources(perf_bench PRIVATE no_cuda.cpp)
endif()

add_library(perf_sweep STATIC options.cpp report.cpp sweep.cpp)
target_link_libraries(perf_sweep PUBLIC perf_bench PRIVATE local_ranks CLI11::CLI11)
# CLI11 takes three times as long to compile with optimization.
set_source_files_properties(options.cpp PROPERTIES COMPILE_OPTIONS -O0)

foreach(collective all_gather reduce_scatter all_reduce broadcast)
  add_executable(${collective}_perf main.cpp)
  target_compile_definitions(${collective}_perf PRIVATE SHARDWIRE_PERF_COLLECTIVE=${collective})
  target_link_libraries(${collective}_perf PRIVATE perf_sweep)
endforeach()
