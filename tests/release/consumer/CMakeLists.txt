cmake_minimum_required(VERSION 3.16)
project(Consumer LANGUAGES C)

find_package(Shardwire 0.1 REQUIRED)
add_executable(quickstart quickstart.c)
set_target_properties(quickstart PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(quickstart PRIVATE Shardwire::shardwire)
