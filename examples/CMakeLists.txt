add_library(local_ranks STATIC common/local_ranks.c)
target_include_directories(local_ranks PUBLIC common)
target_link_libraries(local_ranks PUBLIC Shardwire::shardwire)

add_executable(byte_lm byte_lm/lion.c byte_lm/main.c byte_lm/network.c byte_lm/options.c
                       byte_lm/text.c byte_lm/trainer.c)
target_link_libraries(byte_lm PRIVATE local_ranks m)
set_source_files_properties(byte_lm/text.c PROPERTIES COMPILE_DEFINITIONS
                                                      PROJECT_FOLDER="${PROJECT_SOURCE_DIR}")

add_executable(tensor_parallel tensor_parallel.c)
target_link_libraries(tensor_parallel PRIVATE local_ranks m)

add_executable(quickstart quickstart.c)
target_link_libraries(quickstart PRIVATE Shardwire::shardwire)
