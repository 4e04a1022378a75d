# The modules in cmake/ add the sources of the optional parts.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/kernels/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(device/cuda|comm/transports/nccl|comm/transports/ucx)/[^/]*$")

# Tests link the archive, so that they can reach inside and swap the CUDA runtime for the simulator.
add_library(shardwire_core STATIC ${sources} ${sw_own_sources})
set_property(SOURCE ${sw_own_sources} PROPERTY COMPILE_OPTIONS -w)
target_include_directories(
  shardwire_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                        ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(shardwire_core PUBLIC shardwire_highway shardwire_json shardwire_xxhash
                                            shardwire_sodium -pthread -ldl -lrt)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(base/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

# What the archive needs on real hardware, and a simulator replaces: the CUDA runtime and kernels.
add_library(shardwire_hardware INTERFACE)
