cmake_minimum_required(VERSION 3.16)
project(Consumer LANGUAGES C)

find_package(Shardwire 0.1 REQUIRED)
foreach(library shardwire shardwire_static)
  add_executable(with_${library} quickstart.c)
  set_target_properties(with_${library} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_link_libraries(with_${library} PRIVATE Shardwire::${library})
endforeach()
