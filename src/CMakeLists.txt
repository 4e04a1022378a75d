find_package(nlohmann_json 3.9 REQUIRED)
pkg_check_modules(HWY REQUIRED IMPORTED_TARGET GLOBAL libhwy)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET GLOBAL libsodium)

# The modules in cmake/ add the sources of the optional parts.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ../kernels/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(device/cuda|comm/transports/nccl|comm/transports/ucx)/[^/]*$")

# Tests link the archive, so that they can reach inside and swap the CUDA runtime for the simulator.
add_library(shardwire_core STATIC ${sources})
target_include_directories(
  shardwire_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                        ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(shardwire_core PUBLIC Threads::Threads PkgConfig::HWY PkgConfig::SODIUM
                                            nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(base/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

# What the archive needs on real hardware, and a simulator replaces: the CUDA runtime and kernels.
add_library(shardwire_hardware INTERFACE)

set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(shardwire SHARED $<TARGET_OBJECTS:shardwire_core>)
add_library(Shardwire::shardwire ALIAS shardwire)
target_link_libraries(shardwire PRIVATE shardwire_core shardwire_hardware)
target_include_directories(shardwire PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# It is never unloaded, since one of its threads may still be waiting inside NCCL.
target_link_options(shardwire PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
# Clang leaves a sanitizer's runtime to the program.
if(NOT SHARDWIRE_SANITIZE OR CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_link_options(shardwire PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(shardwire PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
