# Shortens the library's build, most of which goes into reading and instantiating standard headers.

# Precompiled headers defeat ccache.
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED CMAKE_DISABLE_PRECOMPILE_HEADERS)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# Compiles a target's files as one. Their private names must differ.
function(sw_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # GCC takes every included file for a header, in which private types are suspect.
  target_compile_options(${target} PRIVATE
                         $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

block()
  get_target_property(sources shardwire_core SOURCES)
  foreach(source IN LISTS sources)
    set(file SOURCE ${source} TARGET_DIRECTORY shardwire_core)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE folder)
    cmake_path(GET folder PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} group)
    if(folder MATCHES "^src/")
      set_property(${file} PROPERTY UNITY_GROUP ${group})
    elseif(SHARDWIRE_SANITIZE)
      # Unoptimized vector code would make every test slow.
      set_property(${file} APPEND PROPERTY COMPILE_OPTIONS -O1)
    endif()
    # A file with options of its own can't use a header that was compiled without them.
    get_property(options ${file} PROPERTY COMPILE_OPTIONS)
    if(options)
      set_property(${file} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endblock()

if(SHARDWIRE_UNITY)
  set_target_properties(shardwire_core PROPERTIES UNITY_BUILD_MODE GROUP)
  sw_join_sources(shardwire_core)
endif()
target_precompile_headers(
  shardwire_core PRIVATE <algorithm> <array> <atomic> <chrono> <functional> <map> <memory> <mutex>
                         <optional> <span> <stdexcept> <string> <thread> <vector>)
