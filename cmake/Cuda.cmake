# The CUDA device, the NCCL transport and the kernels. The CUDA runtime is linked statically and
# NCCL is opened at run time, so the library also loads where neither they nor a driver exist.

# Whoever has a toolkit expects CUDA.
macro(sw_drop_cuda reason)
  sw_feature_missing(CUDA "${reason}")
  string(CONCAT text "This machine has a CUDA Toolkit, but Shardwire can't be built for GPUs: "
                     "${reason}. SHARDWIRE_CUDA=OFF silences this, and ON makes it an error.")
  message(WARNING "${text}")
  if(SKBUILD) # pip hides what a build prints.
    execute_process(COMMAND sh -c [[printf '\nWARNING: %s\n' "$0" >/dev/tty]] "${text}" ERROR_QUIET)
  endif()
endmacro()

# One of CMake's settings for the CUDA language, or else the environment variable that CMake would
# take it from, as that was when this build was first configured.
function(sw_cuda_setting variable setting environment)
  set(SHARDWIRE_${environment} "$ENV{${environment}}" CACHE STRING "The default of ${setting}")
  mark_as_advanced(SHARDWIRE_${environment})
  if(DEFINED ${setting})
    set(${variable} "${${setting}}" PARENT_SCOPE)
  else()
    set(${variable} "${SHARDWIRE_${environment}}" PARENT_SCOPE)
  endif()
endfunction()

# The compiler and the runtime must be of one toolkit.
sw_cuda_setting(nvcc CMAKE_CUDA_COMPILER CUDACXX)
if(IS_ABSOLUTE "${nvcc}")
  cmake_path(SET CUDAToolkit_ROOT NORMALIZE ${nvcc}/../..)
endif()

set(oldest_toolkit 12.5)
find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_NVCC_EXECUTABLE)
  sw_feature_missing(CUDA "no CUDA Toolkit was found, for which nvcc must be on PATH")
  return()
elseif(CUDAToolkit_VERSION VERSION_LESS oldest_toolkit)
  sw_drop_cuda("the CUDA Toolkit is ${CUDAToolkit_VERSION}, below ${oldest_toolkit}")
  return()
elseif(NOT TARGET CUDA::cudart_static)
  sw_drop_cuda("the toolkit of ${CUDAToolkit_NVCC_EXECUTABLE} lacks the static CUDA runtime")
  return()
endif()
find_path(SHARDWIRE_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT SHARDWIRE_NVTX_INCLUDE_DIR)
  sw_drop_cuda("the toolkit lacks NVTX, which the package cuda-nvtx or cuda-nvtx-dev has")
  return()
endif()

# PyTorch brings NVIDIA's wheel of NCCL. pip hides it from a build's imports, so this asks for places.
set(python python3)
if(Python_EXECUTABLE)
  set(python ${Python_EXECUTABLE})
endif()
execute_process(
  COMMAND ${python} -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep=';')"
  OUTPUT_VARIABLE wheels OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
list(TRANSFORM wheels APPEND /nvidia/nccl)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
          PATHS ${wheels} PATH_SUFFIXES include)
if(NOT NCCL_INCLUDE_DIR)
  set(wheel nvidia-nccl-cu${CUDAToolkit_VERSION_MAJOR})
  sw_drop_cuda("nccl.h was not found, so first pip install ${wheel} or torch, or set NCCL_ROOT")
  return()
endif()

sw_use_headers(cuda ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${SHARDWIRE_NVTX_INCLUDE_DIR})
file(GLOB sources CONFIGURE_DEPENDS src/device/cuda/*.cpp src/comm/transports/nccl/*.cpp)
target_sources(shardwire_core PRIVATE ${sources})

include(cmake/CudaKernels.cmake)
target_link_libraries(shardwire_hardware INTERFACE ${sw_kernels} CUDA::cudart_static)
add_dependencies(shardwire_hardware shardwire_kernels)
list(APPEND sw_own_archives ${sw_kernels})
list(PREPEND sw_system_libraries ${CUDA_cudart_static_LIBRARY})
sw_feature_found(CUDA "CUDA ${CUDAToolkit_VERSION}, for ${sw_gpus}")
