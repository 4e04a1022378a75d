sw_add_test(passes_test SOURCES path_test.cpp protocol_test.cpp WHOLE)
# The search would take minutes without optimization.
set_source_files_properties(protocol_test.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
