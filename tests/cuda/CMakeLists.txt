if(NOT SHARDWIRE_WITH_CUDA)
  return()
endif()

# These run on hardware and on the simulator alike, beside the conformance suite.
add_library(cuda_suite OBJECT backend_test.cpp kernels_test.cpp reduction_test.cpp)
target_link_libraries(cuda_suite PUBLIC test_support shardwire_cuda_headers)
sw_reuse_test_headers(cuda_suite)

sw_add_test(gpu_test SOURCES hardware.cpp LIBRARIES cuda_suite conformance_suite
            LABELS gpu WHOLE TIMEOUT 3600)

sw_add_test(nccl_library_test SOURCES nccl_library_test.cpp LIBRARIES shardwire_cuda_headers)
