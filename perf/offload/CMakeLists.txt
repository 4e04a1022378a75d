# It times the kernels and copies inside a step too, so it links the archive.
add_executable(offload_perf main.cpp measure.cpp parts.cpp plain_disk.cpp steps.cpp)
target_link_libraries(offload_perf PRIVATE shardwire_core shardwire_hardware CLI11::CLI11)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
