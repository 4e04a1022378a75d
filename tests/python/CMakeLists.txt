# A sanitized library can't be loaded into an ordinary interpreter.
if(SHARDWIRE_SANITIZE)
  return()
endif()

function(add_pytest name labels)
  add_test(NAME python/${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND ${PROJECT_SOURCE_DIR}/scripts/python -m pytest -q -p no:cacheprovider ${ARGN})
  # pytest returns 5 when a file has only tests that are not run by default.
  set_tests_properties(
    python/${name} PROPERTIES LABELS "${labels}" TIMEOUT 1200 COST 100 SKIP_RETURN_CODE 5
    SKIP_REGULAR_EXPRESSION "^python: there is no Python test environment"
    ENVIRONMENT SHARDWIRE_LIBRARY=$<TARGET_FILE:shardwire>)
endfunction()

file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file IN LISTS files)
  add_pytest(${file} python tests/python/${file})
endforeach()

# The adapter's main tests again, on the paths that it takes on a GPU.
foreach(topic IN ITEMS aliases borrowing checkpoint distributed edits graphs habits programs
                     released shard streams training weights)
  set(name test_torch_${topic}.py/like-a-gpu)
  add_pytest(${name} python tests/python/test_torch_${topic}.py)
  set_property(TEST python/${name} APPEND PROPERTY ENVIRONMENT SHARDWIRE_TEST_DEVICE=like-a-gpu)
endforeach()

add_pytest(large "python;large" -m large)
