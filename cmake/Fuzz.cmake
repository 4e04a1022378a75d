include_guard(GLOBAL)

# libFuzzer comes with clang, whatever compiler builds the rest.
find_program(SHARDWIRE_FUZZ_COMPILER NAMES clang++ clang++-14 DOC "clang++, for the fuzzers")
if(SHARDWIRE_FUZZ_COMPILER)
  execute_process(COMMAND ${SHARDWIRE_FUZZ_COMPILER} -print-resource-dir
                  OUTPUT_VARIABLE resources OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # The folder is named for the system or for the target, as the distribution chose.
  file(GLOB runtimes "${resources}/lib/*/libclang_rt.fuzzer*.a")
  set_property(GLOBAL PROPERTY sw_fuzz_runtimes "${runtimes}")
endif()

# sw_add_fuzzer(<name> SOURCES <file>... RUNS <count> [SEEDS <folder>] [LIBRARIES <flag>...])
#
# Builds build/tests/bin/<name> with libFuzzer, ASan and UBSan, and gives ctest a short seeded run
# as fuzz/<name>. SOURCES are the entry point and the library's files that it needs; fuzzers
# share their objects. The seeds are only read.
function(sw_add_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RUNS;SEEDS" "SOURCES;LIBRARIES")
  if(SHARDWIRE_SANITIZE)
    return() # It would be the same binary again.
  endif()
  get_property(runtimes GLOBAL PROPERTY sw_fuzz_runtimes)
  if(NOT runtimes)
    add_test(NAME fuzz/${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: needs clang's libFuzzer")
    set_tests_properties(fuzz/${name} PROPERTIES LABELS fuzz SKIP_REGULAR_EXPRESSION skipped)
    return()
  endif()

  set(flags -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -gline-tables-only)
  set(includes $<TARGET_PROPERTY:shardwire_core,INCLUDE_DIRECTORIES>)
  set(targets)
  set(objects)
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    string(MAKE_C_IDENTIFIER fuzz_${relative} target)
    set(object ${PROJECT_BINARY_DIR}/tests/${target}.o)
    if(NOT TARGET ${target})
      add_custom_command(
        OUTPUT ${object}
        COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${SHARDWIRE_FUZZ_COMPILER} -std=c++20 ${flags}
                "-I$<JOIN:${includes},;-I>" -MD -MF ${object}.d -c ${source} -o ${object}
        DEPENDS ${source}
        DEPFILE ${object}.d
        COMMENT "Building ${relative} for fuzzing"
        COMMAND_EXPAND_LISTS VERBATIM)
      add_custom_target(${target} DEPENDS ${object})
    endif()
    list(APPEND targets ${target})
    list(APPEND objects ${object})
  endforeach()

  set(binary ${PROJECT_BINARY_DIR}/tests/bin/${name})
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/${name}.corpus)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_custom_command(
    OUTPUT ${binary}
    COMMAND ${SHARDWIRE_FUZZ_COMPILER} ${flags} ${objects} ${arg_LIBRARIES} -o ${binary}
    DEPENDS ${targets} ${objects}
    COMMENT "Linking ${name}"
    VERBATIM)
  add_custom_target(${name} ALL DEPENDS ${binary})

  # Each run starts from an empty corpus, so that it repeats. Some kernels randomize addresses more
  # than older sanitizer runtimes can bear, so that is turned off where it is allowed.
  add_test(NAME fuzz/${name} COMMAND sh -c [[
rm -rf "$1" && mkdir "$1" || exit
fixed="setarch $(uname -m) -R"
$fixed true 2>/dev/null || fixed=
exec $fixed "$0" "$@"]] ${binary} ${corpus} ${arg_SEEDS} -seed=1 -runs=${arg_RUNS} -timeout=60
                                     -verbosity=0 -print_funcs=0)
  set_tests_properties(fuzz/${name} PROPERTIES LABELS fuzz TIMEOUT 300)
endfunction()
