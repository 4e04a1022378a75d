# A sanitized library is not one that users get.
if(SHARDWIRE_SANITIZE)
  return()
endif()

set(here ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME release/InterfaceIsPinned
         COMMAND ${here}/abi.py --library $<TARGET_FILE:shardwire> --compiler ${CMAKE_C_COMPILER})
add_test(NAME release/InstalledLibraryTrains
         COMMAND ${here}/install.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${CMAKE_C_COMPILER})
# A machine that has Ninja need not have make.
set_tests_properties(release/InstalledLibraryTrains
                     PROPERTIES ENVIRONMENT "CMAKE_GENERATOR=${CMAKE_GENERATOR}")
add_test(NAME release/FirstReleasesProgramsRun
         COMMAND ${here}/earlier.sh 6583801 $<TARGET_FILE:shardwire> ${CMAKE_C_COMPILER})
set_tests_properties(release/FirstReleasesProgramsRun PROPERTIES SKIP_RETURN_CODE 77)
add_test(NAME release/NoLayerIncludesOneAbove
         COMMAND ${here}/layers.sh ${PROJECT_SOURCE_DIR}/scripts/check-layers)
get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES LABELS release TIMEOUT 300)
