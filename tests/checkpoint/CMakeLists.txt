sw_add_test(checkpoint_test SOURCES crash_test.cpp format_test.cpp)
foreach(call pread pwrite fsync linkat rename unlink)
  target_link_options(checkpoint_test PRIVATE LINKER:--wrap=${call})
endforeach()
set(fixture ${CMAKE_CURRENT_SOURCE_DIR}/fixtures/version1)
target_compile_definitions(checkpoint_test PRIVATE VERSION1_FIXTURE="${fixture}")

include(${PROJECT_SOURCE_DIR}/cmake/Fuzz.cmake)
set(readers base/error base/hash base/hash_avx2 checkpoint/checksum checkpoint/element
            checkpoint/file checkpoint/json checkpoint/manifest checkpoint/rank_file
            checkpoint/safetensors)
list(TRANSFORM readers REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/\\1.cpp")
foreach(input manifest rank_file)
  sw_add_fuzzer(${input}_fuzzer SOURCES ${input}_fuzzer.cpp ${readers} SEEDS ${fixture} RUNS 1000)
endforeach()
