find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
pkg_check_modules(HWY REQUIRED IMPORTED_TARGET GLOBAL libhwy)
pkg_check_modules(HWLOC IMPORTED_TARGET GLOBAL hwloc)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ../kernels/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(device/cuda|comm/nccl|comm/ucx)/")

# Tests link the archive, so that they can reach inside and swap the CUDA runtime for the simulator.
add_library(shardwire_core STATIC ${sources})
target_include_directories(shardwire_core PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                 ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_link_libraries(shardwire_core PUBLIC Threads::Threads PkgConfig::HWY
                                            nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
if(HWLOC_FOUND)
  target_link_libraries(shardwire_core PUBLIC PkgConfig::HWLOC)
  target_compile_definitions(shardwire_core PUBLIC SHARDWIRE_WITH_HWLOC)
endif()

add_library(shardwire SHARED $<TARGET_OBJECTS:shardwire_core>)
add_library(Shardwire::shardwire ALIAS shardwire)
target_link_libraries(shardwire PRIVATE shardwire_core)
target_include_directories(shardwire PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
