include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Shardwire)
install(TARGETS shardwire EXPORT Shardwire INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/shardwire TYPE INCLUDE)
# The library's dependencies are all private, so the list of targets is the whole package.
install(EXPORT Shardwire NAMESPACE Shardwire:: FILE ShardwireConfig.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(ShardwireConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ShardwireConfigVersion.cmake DESTINATION ${package_folder})

# Relative to the file itself, because `cmake --install --prefix` chooses the place only later.
set(pkgconfig_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH to_headers ${pkgconfig_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${PROJECT_SOURCE_DIR}/cmake/shardwire.pc.in shardwire.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shardwire.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# A wheel can't hold links, so it gets the library as one file.
install(PROGRAMS $<TARGET_FILE:shardwire> RENAME libshardwire.so DESTINATION shardwire
        COMPONENT python EXCLUDE_FROM_ALL)
