add_executable(checkpoint_perf main.cpp)
target_link_libraries(checkpoint_perf PRIVATE shardwire local_ranks CLI11::CLI11)
# All that it times is in the library or the kernel, and CLI11 compiles much faster this way.
target_compile_options(checkpoint_perf PRIVATE -O0)
