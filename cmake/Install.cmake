include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS shardwire shardwire_static EXPORT Shardwire
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/shardwire TYPE INCLUDE)
install(FILES ${sw_notices} DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/shardwire/notices)

# What the static library needs: the archives that were built with it, and the system's libraries.
install(FILES ${sw_own_archives} DESTINATION ${CMAKE_INSTALL_LIBDIR}/shardwire)
list(TRANSFORM sw_own_archives REPLACE ".*/" "shardwire/" OUTPUT_VARIABLE archives)
set(libraries_folder $<INSTALL_PREFIX>)
cmake_path(APPEND libraries_folder ${CMAKE_INSTALL_LIBDIR}) # An absolute one replaces the prefix.
list(TRANSFORM archives PREPEND ${libraries_folder}/ OUTPUT_VARIABLE installed)
foreach(library IN LISTS installed sw_system_libraries)
  target_link_libraries(shardwire_static INTERFACE $<INSTALL_INTERFACE:${library}>)
endforeach()

# The targets need no others, so their list is the whole package.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Shardwire)
install(EXPORT Shardwire NAMESPACE Shardwire:: FILE ShardwireConfig.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(ShardwireConfigVersion.cmake VERSION ${sw_version}
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ShardwireConfigVersion.cmake DESTINATION ${package_folder})

# Relative to the file itself, because `cmake --install --prefix` chooses the place only later.
function(sw_install_pkg_config name)
  set(folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
  file(RELATIVE_PATH to_headers ${folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  list(JOIN ARGN " " libraries)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/shardwire.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
sw_install_pkg_config(shardwire [[-L${libdir}]] -lshardwire)
list(PREPEND archives libshardwire.a)
list(TRANSFORM archives PREPEND [[${libdir}/]])
sw_install_pkg_config(shardwire-static ${archives} ${sw_system_libraries})

# A wheel can't hold links, so it gets the library as one file. That looks for NCCL in NVIDIA's
# wheel beside it, and for the system's packages where the build found them.
if(SKBUILD)
  set_target_properties(shardwire PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                        INSTALL_RPATH $ORIGIN/../nvidia/nccl/lib INSTALL_RPATH_USE_LINK_PATH ON)
endif()
set(wheel COMPONENT python EXCLUDE_FROM_ALL)
install(PROGRAMS $<TARGET_FILE:shardwire> RENAME libshardwire.so DESTINATION shardwire ${wheel})
install(FILES ${sw_notices} DESTINATION shardwire/notices ${wheel})
