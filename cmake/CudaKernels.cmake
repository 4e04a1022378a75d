# Compiles the kernels into the archive sw_kernels, for the GPUs that sw_gpus names. It calls nvcc
# itself, because enable_language(CUDA) would choose the compiler and the GPUs for a parent project
# too. It follows the settings that CMake has for that language.

block(PROPAGATE sw_kernels sw_gpus)
  sw_cuda_setting(host CMAKE_CUDA_HOST_COMPILER CUDAHOSTCXX)
  sw_cuda_setting(gpus CMAKE_CUDA_ARCHITECTURES CUDAARCHS)
  sw_cuda_setting(flags CMAKE_CUDA_FLAGS CUDAFLAGS)
  separate_arguments(flags UNIX_COMMAND "${flags}")
  if(host)
    list(APPEND flags -ccbin=${host})
  endif()

  # Machine code runs on the later minor versions of its major one, and the newest's PTX on any
  # later GPU. So the default is the first of each major version from sm_75 on.
  if(gpus STREQUAL "")
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE gpus)
    string(REGEX MATCHALL "sm_(75|[89]0|[0-9][0-9]0)" gpus "${gpus}")
    list(TRANSFORM gpus REPLACE "sm_" "")
    list(REMOVE_DUPLICATES gpus)
    list(SORT gpus COMPARE NATURAL)
    list(POP_BACK gpus newest)
    list(TRANSFORM gpus APPEND "-real")
    list(APPEND gpus ${newest})
  endif()
  foreach(gpu IN LISTS gpus)
    if(gpu MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
      set(generate --generate-code=arch=compute_${CMAKE_MATCH_1},code=)
      if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
        list(APPEND flags ${generate}sm_${CMAKE_MATCH_1})
      endif()
      if(NOT CMAKE_MATCH_2 STREQUAL "-real")
        list(APPEND flags ${generate}compute_${CMAKE_MATCH_1})
      endif()
    elseif(gpu) # native, all or all-major
      list(APPEND flags -arch=${gpu})
    endif()
  endforeach()
  list(TRANSFORM gpus REPLACE "-real" "")
  list(JOIN gpus ", " sw_gpus)

  # The kernels must give the CPU's bits, whatever flags came before.
  list(FILTER flags EXCLUDE REGEX "^--?use_fast_math$")
  list(APPEND flags -std=c++20 -O2 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true)
  # Every kernel is bound by memory bandwidth, so a register spill or a stack frame is an error.
  list(APPEND flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  set(source ${PROJECT_SOURCE_DIR}/kernels/cuda/kernels.cu)
  set(sw_kernels ${PROJECT_BINARY_DIR}/libshardwire_kernels.a)
  add_custom_command(
    OUTPUT ${sw_kernels}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -forward-unknown-to-host-compiler ${flags}
            -Xcompiler=-fPIC,-fvisibility=hidden -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/src
            -MD -MF kernels.d -MT libshardwire_kernels.a -c ${source} -o kernels.o
    COMMAND ${CMAKE_COMMAND} -E rm -f ${sw_kernels}
    COMMAND ${CMAKE_AR} rcs ${sw_kernels} kernels.o
    DEPENDS ${source}
    DEPFILE kernels.d
    COMMENT "Building the CUDA kernels"
    VERBATIM)
  add_custom_target(shardwire_kernels DEPENDS ${sw_kernels})
endblock()
