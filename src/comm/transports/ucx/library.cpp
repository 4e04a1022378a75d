#include "comm/transports/ucx/library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "base/error.hpp"
#include "comm/transports/ucx/availability.hpp"

namespace sw::ucx {
namespace {

// Left alone, UCX's constructors take five signals, patch mmap and log to standard output.
constexpr std::array kLoadDefaults = {"UCX_HANDLE_ERRORS=none", "UCX_DEBUG_SIGNO=0",
                                      "UCX_ERROR_SIGNALS=",     "UCX_MEM_EVENTS=no",
                                      "UCX_LOG_LEVEL=fatal",    "UCX_WARN_UNUSED_ENV_VARS=n"};

// Adds those defaults for a while. setenv could free the array under another thread's getenv, so
// this swaps in a second array that is never freed.
class LoadEnvironment {
 public:
  LoadEnvironment() {
    static auto* const entries = new std::vector<char*>;
    entries->clear();
    for (char** entry = saved_; entry != nullptr && *entry != nullptr; ++entry) {
      entries->push_back(*entry);
    }
    // getenv takes the first match, so the user's own values win.
    for (const char* entry : kLoadDefaults) entries->push_back(const_cast<char*>(entry));
    entries->push_back(nullptr);
    environ = ours_ = entries->data();
  }
  LoadEnvironment(const LoadEnvironment&) = delete;
  LoadEnvironment& operator=(const LoadEnvironment&) = delete;
  ~LoadEnvironment() {
    if (environ == ours_) environ = saved_;
  }

 private:
  char** saved_ = environ;
  char** ours_ = nullptr;
};

void* open_handle() {
  const LoadEnvironment environment;
  void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(SW_ERROR_UNAVAILABLE, "UCX could not be loaded (",
         dlerror(),  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
         "); install libucx0, or put its folder on LD_LIBRARY_PATH");
  }
  return handle;
}

template <class Function>
void bind(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) {
    fail(SW_ERROR_UNAVAILABLE, "the installed UCX lacks ", name, "; install 1.13 or later");
  }
}

Library load() {
  void* handle = open_handle();
  Library loaded;
#define SW_BIND(name) bind(handle, #name, loaded.name);
  SW_UCX_FUNCTIONS(SW_BIND)
#undef SW_BIND
  return loaded;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

std::string unavailable_reason() {
  try {
    library();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

void check(ucs_status_t status, const char* action) {
  if (status == UCS_OK) return;
  fail(SW_ERROR_SYSTEM, "UCX could not ", action, ": ", library().ucs_status_string(status),
       "; UCX_LOG_LEVEL=diag says more");
}

}  // namespace sw::ucx
