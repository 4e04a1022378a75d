# The CUDA device, the NCCL transport and the kernels. The CUDA runtime is linked statically and
# NCCL is opened at run time, so the library also loads where neither they nor a driver exist.

set(oldest_toolkit 12.5)
find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  sw_feature_missing(CUDA "no CUDA Toolkit was found")
  return()
elseif(CUDAToolkit_VERSION VERSION_LESS oldest_toolkit)
  sw_feature_missing(CUDA "the CUDA Toolkit is ${CUDAToolkit_VERSION}, below ${oldest_toolkit}")
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include)
if(NOT NCCL_INCLUDE_DIR)
  sw_feature_missing(CUDA "nccl.h was not found; set NCCL_ROOT")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "CUDA compiler")
endif()

# Machine code runs on the later minor versions of its major one, and the newest's PTX on any later
# GPU. So the default is the first of each major version from sm_75 on.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE codes)
  string(REGEX MATCHALL "sm_(75|[89]0|[0-9][0-9]0)" codes "${codes}")
  list(TRANSFORM codes REPLACE "sm_" "")
  list(REMOVE_DUPLICATES codes)
  list(SORT codes COMPARE NATURAL)
  list(POP_BACK codes newest)
  list(TRANSFORM codes APPEND "-real")
  set(CMAKE_CUDA_ARCHITECTURES ${codes} ${newest} CACHE STRING "GPUs to compile the kernels for")
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION) # CMake knows nvcc's flag from 3.25.2 on.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

add_library(shardwire_cuda_headers INTERFACE)
target_include_directories(shardwire_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS}
                                                                   ${NCCL_INCLUDE_DIR})

file(GLOB sources CONFIGURE_DEPENDS src/device/cuda/*.cpp src/comm/transports/nccl/*.cpp)
target_sources(shardwire_core PRIVATE ${sources})
set(includes ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
list(REMOVE_ITEM includes ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
list(TRANSFORM includes PREPEND -isystem)
set_property(SOURCE ${sources} TARGET_DIRECTORY shardwire_core APPEND PROPERTY COMPILE_OPTIONS
                                                                               ${includes})

# Every kernel is bound by memory bandwidth, so a register spill or a stack frame is an error.
add_library(shardwire_kernels STATIC kernels/cuda/kernels.cu)
target_include_directories(shardwire_kernels PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_compile_options(shardwire_kernels PRIVATE --fmad=false -Xcompiler=-fvisibility=hidden
                       -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
set_target_properties(shardwire_kernels PROPERTIES CUDA_STANDARD 20)
target_link_libraries(shardwire_hardware INTERFACE shardwire_kernels CUDA::cudart_static)

string(REPLACE "-real" "" targets "${CMAKE_CUDA_ARCHITECTURES}")
list(JOIN targets ", " targets)
sw_feature_found(CUDA "CUDA ${CUDAToolkit_VERSION}, for ${targets}")
