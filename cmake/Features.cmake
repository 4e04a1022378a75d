# The optional parts of the library. Each has an option, a module that looks for what it needs, and
# a macro in the generated header "base/config.hpp".

# Declares the option SHARDWIRE_<name>: AUTO (use it if it is found), ON (fail if not) or OFF.
# The environment variable of that name gives its default, which is how pip's users set it.
macro(sw_feature name purpose)
  set(sw_default AUTO)
  if(NOT "$ENV{SHARDWIRE_${name}}" STREQUAL "")
    set(sw_default "$ENV{SHARDWIRE_${name}}")
  endif()
  set(SHARDWIRE_${name} ${sw_default} CACHE STRING "${purpose}: AUTO, ON or OFF")
  set_property(CACHE SHARDWIRE_${name} PROPERTY STRINGS AUTO ON OFF)
  list(APPEND sw_features ${name})
  set(SHARDWIRE_WITH_${name} OFF)
  set(sw_${name}_purpose "${purpose}")
  set(sw_${name}_detail "SHARDWIRE_${name} is ${SHARDWIRE_${name}}")
endmacro()

macro(sw_feature_found name detail)
  set(SHARDWIRE_WITH_${name} ON)
  set(sw_${name}_detail "${detail}")
endmacro()

macro(sw_feature_missing name reason)
  set(sw_${name}_detail "${reason}")
endmacro()

# Makes shardwire_<name>_headers. Its folders may also have other releases of the library's
# dependencies, so they are searched after those.
function(sw_use_headers name)
  add_library(shardwire_${name}_headers INTERFACE)
  target_include_directories(shardwire_${name}_headers SYSTEM INTERFACE ${ARGN})
  target_link_libraries(shardwire_core PUBLIC shardwire_${name}_headers)
endfunction()

# Prints what is on and off, and writes the header.
function(sw_settle_features)
  message(STATUS "Shardwire ${sw_version} ${CMAKE_BUILD_TYPE}")
  foreach(name IN LISTS sw_features)
    string(TOUPPER "${SHARDWIRE_${name}}" wanted)
    if(wanted AND NOT wanted STREQUAL "AUTO" AND NOT SHARDWIRE_WITH_${name})
      message(FATAL_ERROR "SHARDWIRE_${name} is ${wanted}, but ${sw_${name}_detail}")
    endif()
    message(STATUS "  ${sw_${name}_purpose}: ${SHARDWIRE_WITH_${name}} (${sw_${name}_detail})")
    string(REGEX REPLACE "[\\\"]" "\\\\\\0" sw_${name}_literal "${sw_${name}_detail}")
  endforeach()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/config.hpp.in
                 ${PROJECT_BINARY_DIR}/generated/base/config.hpp)
endfunction()
