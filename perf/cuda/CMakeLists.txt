if(NOT SHARDWIRE_WITH_CUDA)
  return()
endif()

# libshardwire exports only the C API, so this has its own copy of the code that opens NCCL.
add_library(perf_cuda STATIC plain_nccl.cpp ${PROJECT_SOURCE_DIR}/src/comm/transports/nccl/library.cpp
                             ${PROJECT_SOURCE_DIR}/src/base/error.cpp)
target_include_directories(perf_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(perf_cuda PRIVATE perf_bench shardwire_cuda_headers CUDA::cudart_static
                                        ${CMAKE_DL_LIBS})

add_executable(kernel_perf kernel_perf.cpp ../offload/measure.cpp)
target_link_libraries(kernel_perf PRIVATE shardwire_core shardwire_hardware shardwire_cuda_headers)
