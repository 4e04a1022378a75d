// The functions of libraries that are opened at run time.
#pragma once

#include <dlfcn.h>

namespace sw {

// Points `function` at the library's function of that name, and says whether it has one.
template <class Function>
bool find_function(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace sw
