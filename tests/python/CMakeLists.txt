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

set(folder ${CMAKE_CURRENT_SOURCE_DIR})
file(GLOB_RECURSE others CONFIGURE_DEPENDS ${folder}/test_*.py)

# Importing PyTorch takes longer than many files' tests, so files with the same imports run as one.
set(transformers plan_models readme torch_checkpoint torch_distilgpt2 torch_large_models
                 torch_pretrained torch_transformers training_benchmark)
list(TRANSFORM transformers REPLACE ".+" "${folder}/test_\\0.py")
list(REMOVE_ITEM others ${transformers})
set(engine ${others})
list(FILTER engine INCLUDE REGEX "/test_engine[^/]*$")
list(REMOVE_ITEM others ${engine})
add_pytest(engine python ${engine})
set(integrations ${others})
list(FILTER integrations INCLUDE REGEX "/test_integrations_[^/]*$")
list(REMOVE_ITEM others ${integrations})
add_pytest(integrations python ${integrations})
set(adapter ${others})
list(FILTER adapter INCLUDE REGEX "/test_torch_[^/]*$")
list(REMOVE_ITEM adapter ${folder}/test_torch_compile.py)
list(REMOVE_ITEM others ${adapter})
add_pytest(torch python ${adapter})
add_pytest(transformers python ${transformers})
foreach(file IN LISTS others)
  file(RELATIVE_PATH name ${folder} ${file})
  add_pytest(${name} python ${file})
endforeach()

# The adapter's main tests again, on the paths that it takes on a GPU.
set(again optimizer_state aliases borrowing distributed edits gradients gradient_errors released
          shard streams training weights checkpoint)
# These are about the course of a program, which is the same on both kinds of device.
set(courses graphs habits joins paths programs)
list(TRANSFORM again REPLACE ".+" "${folder}/test_torch_\\0.py")
list(TRANSFORM courses REPLACE ".+" "${folder}/test_torch_\\0.py")
add_pytest(torch/like-a-gpu python ${again})
add_pytest(torch/like-a-gpu/courses "python;large" ${courses})
set_property(TEST python/torch/like-a-gpu python/torch/like-a-gpu/courses APPEND
             PROPERTY ENVIRONMENT SHARDWIRE_TEST_DEVICE=like-a-gpu)

# The longest start first, so that no core idles at the end.
set_tests_properties(python/torch python/torch/like-a-gpu PROPERTIES COST 400 TIMEOUT 2400)

add_pytest(large "python;large" -m large)
