# A search leaves its result in the cache, where it would answer the parent's later search for the
# same thing, such as a CUDA Toolkit. So at the end of this folder, the entries that it added are
# taken out. The paths that were found are kept under other names, for the next time.

get_property(sw_parents_entries DIRECTORY PROPERTY CACHE_VARIABLES)
foreach(entry IN LISTS sw_parents_entries)
  if(entry MATCHES "^SHARDWIRE_FOUND_(.*)")
    set(${CMAKE_MATCH_1} "${${entry}}")
  endif()
endforeach()

function(sw_restore_cache)
  get_property(added DIRECTORY PROPERTY CACHE_VARIABLES)
  list(REMOVE_ITEM added ${sw_parents_entries})
  list(FILTER added EXCLUDE REGEX "SHARDWIRE_")
  foreach(entry IN LISTS added)
    get_property(type CACHE ${entry} PROPERTY TYPE)
    if(type MATCHES "PATH" AND IS_ABSOLUTE "$CACHE{${entry}}" AND EXISTS "$CACHE{${entry}}")
      set(SHARDWIRE_FOUND_${entry} "$CACHE{${entry}}" CACHE INTERNAL "")
    endif()
    unset(${entry} CACHE)
  endforeach()
endfunction()
cmake_language(DEFER CALL sw_restore_cache)
