set(SHARDWIRE_SANITIZE "" CACHE STRING "The value of -fsanitize=, such as address,undefined")
if(SHARDWIRE_SANITIZE)
  add_compile_options(-fsanitize=${SHARDWIRE_SANITIZE} -fno-sanitize-recover=all -g1
                      -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SHARDWIRE_SANITIZE})
endif()
