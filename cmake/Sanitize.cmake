set(SHARDWIRE_SANITIZE "" CACHE STRING "The value of -fsanitize=, such as address,undefined")
if(SHARDWIRE_SANITIZE)
  set(flags -fsanitize=${SHARDWIRE_SANITIZE} -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  add_link_options(-fsanitize=${SHARDWIRE_SANITIZE})
endif()

# A sanitized build is mostly made once and from nothing, so each folder of src/ and each test
# program is compiled as one file, in a third of the time. Private names must differ within those.
function(sw_shorten_sanitized_build)
  get_target_property(sources shardwire_core SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${folder})
    string(MAKE_C_IDENTIFIER ${folder} group)
    if(folder MATCHES "^src/")
      set_property(SOURCE ${source} TARGET_DIRECTORY shardwire_core PROPERTY UNITY_GROUP ${group})
    else()
      # Unoptimized vector code would make every test slow.
      set_property(SOURCE ${source} TARGET_DIRECTORY shardwire_core APPEND
                   PROPERTY COMPILE_OPTIONS -O1)
    endif()
  endforeach()
  set_target_properties(shardwire_core PROPERTIES UNITY_BUILD_MODE GROUP)
  sw_join_sources(shardwire_core)
endfunction()

function(sw_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # GCC takes every included file for a header, in which private types are suspect.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
