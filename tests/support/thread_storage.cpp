// A library to load at run time, with thread-local storage such as UCX has.
#include <array>

extern "C" [[gnu::visibility("default")]] void* thread_storage() {
  thread_local std::array<char, 36> storage;
  return storage.data();
}
