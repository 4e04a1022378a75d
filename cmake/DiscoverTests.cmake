# Run by ctest for each sw_run_tests. CMake's own gtest_discover_tests can't give a test several
# labels or variables.
function(add_gtest name filter labels)
  add_test("${name}" "${binary}" "--gtest_filter=${filter}")
  set_tests_properties("${name}" PROPERTIES LABELS "${labels}" ENVIRONMENT "${environment}"
                                            TIMEOUT ${timeout} SKIP_RETURN_CODE 77)
endfunction()

execute_process(COMMAND "${binary}" --gtest_list_tests "--gtest_filter=${filter}" TIMEOUT 60
                OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
if(whole OR failed)
  # A binary that is missing or can't start becomes one test that fails.
  if(NOT filter MATCHES "-")
    string(APPEND filter "-")
  endif()
  add_gtest("${prefix}" "${filter}:Large*:*/Large*" "${labels}")
  set_tests_properties("${prefix}" PROPERTIES COST 150) # A long test starts early.
  return()
endif()

string(REGEX REPLACE "  #[^\n]*" "" listing "${listing}")
string(REPLACE "\n" ";" lines "${listing}")
foreach(line IN LISTS lines)
  if(line MATCHES "^([^ ]+\\.)$")
    set(suite ${CMAKE_MATCH_1})
    set(suite_labels ${labels})
    if(suite MATCHES "(^|/)Large")
      list(APPEND suite_labels large)
    endif()
  elseif(line MATCHES "^  ([^ ]+)$")
    add_gtest("${prefix}/${suite}${CMAKE_MATCH_1}" "${suite}${CMAKE_MATCH_1}" "${suite_labels}")
  endif()
endforeach()
