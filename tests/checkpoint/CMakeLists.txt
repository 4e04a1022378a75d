sw_add_test(checkpoint_test SOURCES crash_test.cpp format_test.cpp layouts_test.cpp
                                    page_cache_test.cpp slice_folders_test.cpp)
foreach(call pread pwrite fsync fdatasync close linkat rename unlink)
  target_link_options(checkpoint_test PRIVATE LINKER:--wrap=${call})
endforeach()
set(fixtures ${CMAKE_CURRENT_SOURCE_DIR}/fixtures)
target_compile_definitions(checkpoint_test PRIVATE FIXTURES="${fixtures}")

include(${PROJECT_SOURCE_DIR}/cmake/Fuzz.cmake)
set(readers base/error base/fork base/hash base/hash_avx2 checkpoint/checksum checkpoint/element
            checkpoint/file checkpoint/json checkpoint/manifest checkpoint/rank_file
            checkpoint/rule_record checkpoint/safetensors)
list(TRANSFORM readers REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/\\1.cpp")
foreach(input manifest rank_file)
  sw_add_fuzzer(${input}_fuzzer SOURCES ${input}_fuzzer.cpp ${readers} SEEDS ${fixtures} RUNS 1000)
endforeach()
