#include "comm/transports/ucx/library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <vector>

#include "base/error.hpp"
#include "base/symbols.hpp"
#include "comm/transports/ucx/availability.hpp"
#include "comm/transports/ucx/log.hpp"
#include "comm/transports/ucx/site.hpp"

namespace sw::ucx {
namespace {

// Left alone, UCX's constructors take five signals and log to standard output.
constexpr std::array kLoadDefaults = {"UCX_HANDLE_ERRORS=none", "UCX_DEBUG_SIGNO=0",
                                      "UCX_ERROR_SIGNALS=", "UCX_LOG_FILE=stderr",
                                      "UCX_WARN_UNUSED_ENV_VARS=n"};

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
    const SiteSettings site;
    for (const char* entry : kLoadDefaults) {
      if (!site.has({entry, std::strchr(entry, '=')})) entries->push_back(const_cast<char*>(entry));
    }
    // With memory events on, loading UCX patches mmap. A registration cache needs them, be it ours
    // or an MPI's, and RDMA needs such a cache.
    if (!has_rdma_devices() && !site.has("UCX_MEM_EVENTS")) {
      entries->push_back(const_cast<char*>("UCX_MEM_EVENTS=no"));
    }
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
  if (!find_function(handle, name, function)) {
    fail(SW_ERROR_UNAVAILABLE, "the installed UCX lacks ", name, "; install 1.13 or later");
  }
}

Library load() {
  void* handle = open_handle();
  Library loaded;
#define SW_BIND(name) bind(handle, #name, loaded.name);
  SW_UCX_FUNCTIONS(SW_BIND)
#undef SW_BIND
  Dl_info place{};
  if (dladdr(reinterpret_cast<void*>(loaded.ucs_status_string), &place) != 0) {
    loaded.folder = std::filesystem::path(place.dli_fname).parent_path();
  }
  const SiteSettings site(loaded.folder);
  loaded.ucs_log_push_handler(log_handler(site.has("UCX_LOG_LEVEL") || site.has("UCX_LOG_FILE")));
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

void check(ucs_status_t status, std::string_view action) {
  if (status == UCS_OK) return;
  const std::string logged = logged_lines();
  fail(SW_ERROR_SYSTEM, "UCX could not ", action, ": ", library().ucs_status_string(status), logged,
       tells_of_descriptors(logged)
           ? "; raise `ulimit -n`"
           : "; UCX_LOG_LEVEL=diag says more, and SHARDWIRE_TRANSPORT=tcp does without UCX");
}

}  // namespace sw::ucx
