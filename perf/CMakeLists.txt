find_package(CLI11 2.1 REQUIRED)

# The collective binaries link perf_cuda if the folder of that name has made it.
sw_add_subdirectories(cuda collectives)
