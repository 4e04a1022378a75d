# The four libraries that Shardwire can't do without. Each is the system's package if there is one,
# and otherwise a pinned source release, which is linked in. They become the targets
# shardwire_highway, shardwire_json, shardwire_xxhash and shardwire_sodium, and these lists:
#
#   sw_system_libraries     the files and flags that link the system's packages
#   sw_own_sources          the files that are compiled with the library's own
#   sw_own_archives         the static libraries that are built here
#   sw_notices              the licence texts of the source releases

option(SHARDWIRE_SYSTEM_PACKAGES "Prefer the system's packages to the pinned source releases" ON)
set(SHARDWIRE_SOURCES "" CACHE PATH
    "A folder with the archives of the pinned source releases, which are then not downloaded")
if(NOT SHARDWIRE_SOURCES)
  set(SHARDWIRE_SOURCES "$ENV{SHARDWIRE_SOURCES}")
endif()
set(sw_system_libraries -pthread -ldl -lrt -lm)
set(sw_own_sources)
set(sw_own_archives)
set(sw_notices)
set(sw_unobtained "")
find_package(PkgConfig QUIET)

# Makes shardwire_<name>, and gives it the package that pkg-config finds, if any.
macro(sw_find_package name module)
  add_library(shardwire_${name} INTERFACE)
  set(sw_found FALSE)
  if(SHARDWIRE_SYSTEM_PACKAGES AND PKG_CONFIG_FOUND)
    pkg_check_modules(SHARDWIRE_PC_${name} QUIET ${module})
    set(sw_found ${SHARDWIRE_PC_${name}_FOUND})
  endif()
  if(sw_found)
    target_include_directories(shardwire_${name} SYSTEM
                               INTERFACE ${SHARDWIRE_PC_${name}_INCLUDE_DIRS})
  endif()
endmacro()

# Unpacks a release into _deps/<name>, and sets sw_source to that folder. Where it can't, it leaves
# sw_source empty and adds to sw_unobtained, so that one message names all that is missing.
function(sw_get_release name package url sha256 licence)
  set(source ${PROJECT_BINARY_DIR}/_deps/${name})
  set(sw_source "" PARENT_SCOPE)
  if(NOT EXISTS ${source}/${sha256})
    sw_unpack_release(${source} ${url} ${sha256})
  endif()
  if(NOT EXISTS ${source}/${sha256})
    string(APPEND sw_unobtained "  ${name}: the package ${package}, or ${url} (${sw_why_not})\n")
    return(PROPAGATE sw_unobtained)
  endif()
  message(STATUS "Shardwire uses the pinned source release of ${name}")
  set(sw_source ${source})
  file(COPY_FILE ${source}/${licence} ${source}.txt ONLY_IF_DIFFERENT)
  list(APPEND sw_notices ${source}.txt)
  return(PROPAGATE sw_source sw_notices)
endfunction()

# A file named for the checksum marks the folder as complete. Otherwise sw_why_not has the reason.
function(sw_unpack_release source url sha256)
  if(SHARDWIRE_SOURCES)
    # Archives are known by their contents, since every downloader names them differently.
    file(GLOB archives LIST_DIRECTORIES FALSE "${SHARDWIRE_SOURCES}/*gz")
    set(url "")
    foreach(archive IN LISTS archives)
      file(SHA256 ${archive} sum)
      if(sum STREQUAL sha256)
        set(url "file://${archive}")
      endif()
    endforeach()
    if(NOT url)
      set(sw_why_not "no archive in ${SHARDWIRE_SOURCES} has its SHA-256")
      return(PROPAGATE sw_why_not)
    endif()
  endif()
  file(REMOVE_RECURSE ${source} ${source}.new)
  set(archive ${source}.new/archive.tar.gz)
  file(DOWNLOAD "${url}" ${archive} STATUS status TLS_VERIFY ON TIMEOUT 300 INACTIVITY_TIMEOUT 20)
  list(GET status 0 failed)
  list(GET status 1 sw_why_not)
  if(failed)
    return(PROPAGATE sw_why_not)
  endif()
  file(SHA256 ${archive} sum)
  if(NOT sum STREQUAL sha256)
    set(sw_why_not "the download's SHA-256 is not ${sha256}")
    return(PROPAGATE sw_why_not)
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${source}.new/unpacked)
  file(GLOB top ${source}.new/unpacked/*)
  file(RENAME ${top} ${source})
  file(REMOVE_RECURSE ${source}.new)
  file(TOUCH ${source}/${sha256})
endfunction()

sw_find_package(highway libhwy>=1.0.3)
if(sw_found)
  target_link_libraries(shardwire_highway INTERFACE ${SHARDWIRE_PC_highway_LINK_LIBRARIES})
  list(APPEND sw_system_libraries ${SHARDWIRE_PC_highway_LINK_LIBRARIES})
else()
  sw_get_release(highway libhwy-dev https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
                 7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343 LICENSE-BSD3)
  if(sw_source)
    # Its own CMake project would fill a parent's cache, and the dispatch needs only these files.
    set(sw_own_sources ${sw_source}/hwy/abort.cc ${sw_source}/hwy/per_target.cc
                       ${sw_source}/hwy/targets.cc)
    target_include_directories(shardwire_highway SYSTEM INTERFACE ${sw_source})
  endif()
endif()

add_library(shardwire_json INTERFACE)
if(SHARDWIRE_SYSTEM_PACKAGES)
  find_package(nlohmann_json 3.9 QUIET)
endif()
if(SHARDWIRE_SYSTEM_PACKAGES AND nlohmann_json_FOUND)
  target_link_libraries(shardwire_json INTERFACE nlohmann_json::nlohmann_json)
else()
  sw_get_release(nlohmann-json nlohmann-json3-dev
                 https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
                 0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406 LICENSE.MIT)
  target_include_directories(shardwire_json SYSTEM INTERFACE ${sw_source}/single_include)
endif()

sw_find_package(xxhash libxxhash>=0.8) # Its header has all of its code.
if(NOT sw_found)
  sw_get_release(xxhash libxxhash-dev
                 https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
                 aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80 LICENSE)
  target_include_directories(shardwire_xxhash SYSTEM INTERFACE ${sw_source})
endif()

sw_find_package(sodium libsodium>=1.0.16)
if(sw_found)
  set(sw_sodium_library ${SHARDWIRE_PC_sodium_LINK_LIBRARIES})
  list(APPEND sw_system_libraries ${sw_sodium_library})
else()
  sw_get_release(libsodium libsodium-dev
                 https://github.com/jedisct1/libsodium/archive/refs/tags/1.0.22-RELEASE.tar.gz
                 5838bb0c3da6148c24ebe531d1ed1297de9a87aea77d426bcd99f289e681631c LICENSE)
  if(sw_source)
    find_program(SHARDWIRE_MAKE NAMES gmake make DOC "make, which builds libsodium")
    if(NOT SHARDWIRE_MAKE)
      message(FATAL_ERROR "Shardwire needs libsodium. Install libsodium-dev, or make to build it")
    endif()
    set(sw_sodium_library ${PROJECT_BINARY_DIR}/_deps/libsodium.a)
    add_custom_command(
      OUTPUT ${sw_sodium_library}
      COMMAND sh ${PROJECT_SOURCE_DIR}/cmake/build-libsodium.sh ${sw_source} ${sw_sodium_library}
              ${SHARDWIRE_MAKE} "CC=${CMAKE_C_COMPILER} ${CMAKE_C_COMPILER_ARG1}"
              "CFLAGS=${CMAKE_C_FLAGS} -O1"
      COMMENT "Building libsodium"
      VERBATIM)
    add_custom_target(shardwire_libsodium DEPENDS ${sw_sodium_library})
    add_dependencies(shardwire_sodium shardwire_libsodium)
    target_include_directories(shardwire_sodium SYSTEM INTERFACE ${sw_source}/src/libsodium/include)
    list(APPEND sw_own_archives ${sw_sodium_library})
  endif()
endif()
target_link_libraries(shardwire_sodium INTERFACE ${sw_sodium_library})

if(sw_unobtained)
  message(FATAL_ERROR "Shardwire needs these, and found no package and no source release:\n"
          "${sw_unobtained}"
          "Install the packages and pkg-config (these are Debian's names). Without root, download "
          "the archives into a folder, and set the variable SHARDWIRE_SOURCES to its full path.")
endif()
