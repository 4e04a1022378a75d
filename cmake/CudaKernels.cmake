# Compiles the kernels into the archive sw_kernels, for the GPUs that sw_gpus names. It calls nvcc
# itself, because enable_language(CUDA) would choose the compiler and the GPUs for a parent project
# too. It follows the settings that CMake has for that language.

# Sets a variable to the first of three values that is not empty.
function(sw_first_of variable)
  foreach(value IN ITEMS "${ARGV3}" "${ARGV2}" "${ARGV1}")
    if(NOT value STREQUAL "")
      set(${variable} "${value}" PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

block(PROPAGATE sw_kernels sw_gpus)
  sw_first_of(nvcc "${CMAKE_CUDA_COMPILER}" "$ENV{CUDACXX}" "${CUDAToolkit_NVCC_EXECUTABLE}")
  sw_first_of(host "${CMAKE_CUDA_HOST_COMPILER}" "$ENV{CUDAHOSTCXX}" "${CMAKE_CXX_COMPILER}")

  # Machine code runs on the later minor versions of its major one, and the newest's PTX on any
  # later GPU. So the default is the first of each major version from sm_75 on.
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE codes)
  string(REGEX MATCHALL "sm_(75|[89]0|[0-9][0-9]0)" codes "${codes}")
  list(TRANSFORM codes REPLACE "sm_" "")
  list(REMOVE_DUPLICATES codes)
  list(SORT codes COMPARE NATURAL)
  list(POP_BACK codes newest)
  list(TRANSFORM codes APPEND "-real")
  list(APPEND codes ${newest})
  sw_first_of(gpus "${CMAKE_CUDA_ARCHITECTURES}" "$ENV{CUDAARCHS}" "${codes}")

  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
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

  # Every kernel is bound by memory bandwidth, so a register spill or a stack frame is an error.
  set(strict -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  set(source ${PROJECT_SOURCE_DIR}/kernels/cuda/kernels.cu)
  set(sw_kernels ${PROJECT_BINARY_DIR}/libshardwire_kernels.a)
  add_custom_command(
    OUTPUT ${sw_kernels}
    COMMAND ${nvcc} -ccbin=${host} -std=c++20 -O2 --fmad=false ${strict} ${flags}
            -Xcompiler=-fPIC,-fvisibility=hidden -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/src
            -MD -MF kernels.d -MT libshardwire_kernels.a -c ${source} -o kernels.o
    COMMAND ${CMAKE_AR} rcs ${sw_kernels} kernels.o
    DEPENDS ${source}
    DEPFILE kernels.d
    COMMENT "Building the CUDA kernels"
    VERBATIM)
  add_custom_target(shardwire_kernels DEPENDS ${sw_kernels})
endblock()
