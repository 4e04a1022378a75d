# Precompiled headers defeat ccache.
if(CMAKE_CXX_COMPILER_LAUNCHER AND NOT DEFINED CMAKE_DISABLE_PRECOMPILE_HEADERS)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# Most files of the library take as long to read the standard headers as to compile their own code.
# Call it last: a file with options of its own can't use a header that was compiled without them.
function(sw_precompile_standard_headers)
  target_precompile_headers(
    shardwire_core PRIVATE <algorithm> <array> <atomic> <chrono> <functional> <map> <memory> <mutex>
                           <optional> <span> <stdexcept> <string> <thread> <vector>)
  get_target_property(sources shardwire_core SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(options ${source} TARGET_DIRECTORY shardwire_core COMPILE_OPTIONS)
    if(options)
      set_property(SOURCE ${source} TARGET_DIRECTORY shardwire_core
                   PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()
