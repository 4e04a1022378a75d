#include "comm/transports/nccl/library.hpp"

#include <dlfcn.h>

#include <memory>

#include "base/error.hpp"
#include "base/symbols.hpp"
#include "comm/transports/nccl/availability.hpp"

namespace sw::nccl {
namespace {

constexpr const char* kFile = "libnccl.so.2";
constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);
constexpr int kFirstWithWindows = NCCL_VERSION(2, 27, 3);
constexpr int kFirstWithCopyEngines = NCCL_VERSION(2, 28, 3);

template <class Function>
void need(void* handle, const char* name, Function*& function) {
  if (!find_function(handle, name, function)) fail(SW_ERROR_UNAVAILABLE, kFile, " lacks ", name);
}

void* open_file() {
  if (void* loaded = dlopen(kFile, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  if (void* found = dlopen(kFile, RTLD_NOW | RTLD_LOCAL)) return found;
  fail(SW_ERROR_UNAVAILABLE, "NCCL is not available: ", dlerror(),
       "; install it, or put the folder of ", kFile, " on LD_LIBRARY_PATH");
}

Library load(void* handle) {
  Library nccl;
  decltype(&ncclGetVersion) get_version = nullptr;
  need(handle, "ncclGetVersion", get_version);
  if (get_version(&nccl.version) != ncclSuccess || nccl.version < kOldestVersion) {
    fail(SW_ERROR_UNAVAILABLE, "NCCL ", nccl.version_text(), " is too old: 2.18 is needed");
  }
  need(handle, "ncclGetErrorString", nccl.get_error_string);
  need(handle, "ncclGetLastError", nccl.get_last_error);
  need(handle, "ncclGetUniqueId", nccl.get_unique_id);
  need(handle, "ncclCommInitRankConfig", nccl.init_rank_config);
  need(handle, "ncclCommGetAsyncError", nccl.get_async_error);
  need(handle, "ncclCommCount", nccl.count);
  need(handle, "ncclCommUserRank", nccl.user_rank);
  need(handle, "ncclCommCuDevice", nccl.cu_device);
  need(handle, "ncclCommDestroy", nccl.destroy);
  need(handle, "ncclCommAbort", nccl.abort);
  need(handle, "ncclGroupStart", nccl.group_start);
  need(handle, "ncclGroupEnd", nccl.group_end);
  need(handle, "ncclAllGather", nccl.all_gather);
  need(handle, "ncclReduceScatter", nccl.reduce_scatter);
  need(handle, "ncclAllReduce", nccl.all_reduce);
  need(handle, "ncclBroadcast", nccl.broadcast);
  need(handle, "ncclReduce", nccl.reduce);
  need(handle, "ncclSend", nccl.send);
  need(handle, "ncclRecv", nccl.recv);
  if (nccl.version >= NCCL_VERSION(2, 19, 0)) {
    need(handle, "ncclMemAlloc", nccl.mem_alloc);
    need(handle, "ncclMemFree", nccl.mem_free);
    need(handle, "ncclCommRegister", nccl.register_buffer);
    need(handle, "ncclCommDeregister", nccl.deregister_buffer);
  }
  if (nccl.version >= kFirstWithWindows) {
    find_function(handle, "ncclCommWindowRegister", nccl.register_window);
    find_function(handle, "ncclCommWindowDeregister", nccl.deregister_window);
  }
  if (nccl.version >= NCCL_VERSION(2, 28, 7)) find_function(handle, "ncclCommRevoke", nccl.revoke);
  return nccl;
}

}  // namespace

const Library& Library::open() {
  static const Library library = load(open_file());
  return library;
}

std::string unavailable_reason() {
  try {
    // NCCL is closed again, or it would take the place of a copy that the process loads later.
    const std::unique_ptr<void, int (*)(void*)> handle(open_file(), dlclose);
    load(handle.get());
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

Registration Library::resolve(Registration asked) const {
  const auto require_release = [&](bool met, const char* release, const std::string& instead) {
    if (met) return;
    fail(SW_ERROR_UNAVAILABLE,
         "SHARDWIRE_NCCL_REGISTER=", asked == Registration::window ? "window" : "copy-engine",
         " needs NCCL ", release, " or later, but ", instead);
  };
  const std::string loaded = cat("this process has ", version_text());
  if (asked == Registration::copy_engine) {
    require_release(version >= kFirstWithCopyEngines, "2.28.3", loaded);
    require_release(NCCL_VERSION_CODE >= kFirstWithCopyEngines, "2.28.3",
                    "Shardwire was built with an older nccl.h");
  }
  if (asked >= Registration::window) require_release(register_window != nullptr, "2.27.3", loaded);
  return mem_alloc != nullptr ? asked : Registration::off;
}

std::string Library::version_text() const {
  const int per_major = version < 10000 ? 1000 : 10000;  // The number has one more digit from 2.9.
  return cat(version / per_major, ".", version % per_major / 100, ".", version % 100);
}

}  // namespace sw::nccl
