find_package(CLI11 2.1 QUIET)
if(NOT CLI11_FOUND)
  message(STATUS "  The perf binaries are left out: they need CLI11 2.1, which libcli11-dev has")
  return()
endif()

# The collective binaries link perf_cuda if the folder of that name has made it.
sw_add_subdirectories(cuda collectives)
