# The two libraries that users link: Shardwire::shardwire and Shardwire::shardwire_static.

add_library(shardwire SHARED $<TARGET_OBJECTS:shardwire_core>)
target_link_libraries(shardwire PRIVATE shardwire_core shardwire_hardware)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
# It is never unloaded, since one of its threads may still be waiting inside NCCL.
target_link_options(shardwire PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
# Clang leaves a sanitizer's runtime to the program.
if(NOT SHARDWIRE_SANITIZE OR CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_link_options(shardwire PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(shardwire PROPERTIES VERSION ${sw_version} SOVERSION ${sw_major_version}
                                           LINK_DEPENDS ${exports})

# A program in C links it too, so it names the C++ runtime.
set(sw_cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER sw_cxx_runtime INCLUDE REGEX "c[+][+]$")
list(TRANSFORM sw_cxx_runtime PREPEND -l)
list(APPEND sw_system_libraries ${sw_cxx_runtime})
add_library(shardwire_static STATIC $<TARGET_OBJECTS:shardwire_core>)
add_dependencies(shardwire_static shardwire) # That one builds all that both are made of.
set_target_properties(shardwire_static PROPERTIES OUTPUT_NAME shardwire
                                                  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
foreach(library IN LISTS sw_own_archives sw_system_libraries)
  target_link_libraries(shardwire_static INTERFACE $<BUILD_INTERFACE:${library}>)
endforeach()

foreach(library shardwire shardwire_static)
  add_library(Shardwire::${library} ALIAS ${library})
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()
