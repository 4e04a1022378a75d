# One suite for every device and transport. It uses the C API alone, and is compiled once.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(sources)
  add_library(conformance_suite OBJECT ${sources})
  target_link_libraries(conformance_suite PUBLIC test_support)
  sw_reuse_test_headers(conformance_suite)
  sw_add_test(conformance_test LIBRARIES conformance_suite LABELS conformance)
endif()
# The reference's loops would take most of the suite's time without optimization.
set_source_files_properties(collective_trial.cpp models.cpp reference.cpp rule_trainer.cpp
  sliced_trainer.cpp trainer.cpp
  PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
