// NCCL, opened at run time, so that one binary also serves machines without it.
#pragma once

#include <nccl.h>

#include <array>
#include <string>

#include "base/dtype.hpp"
#include "base/settings.hpp"

struct ncclWindow_vidmem;

namespace sw::nccl {

inline bool failed(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

// NCCL has no booleans, and its older versions have no 8-bit floats.
inline ncclDataType_t to_nccl(DType type) {
  constexpr std::array kTypes{ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat64, ncclInt32,
                              ncclInt64,   ncclUint8,   ncclInt8,     ncclUint8,   ncclUint8,
                              ncclUint8,   ncclUint32,  ncclUint64};
  static_assert(kTypes.size() == static_cast<std::size_t>(kLastDType) + 1);
  return kTypes.at(static_cast<std::size_t>(type));
}

struct Library {
  // The process's own copy if it has one, such as PyTorch's: a borrowed handle belongs to the copy
  // that made it. It stays open. Throws SW_ERROR_UNAVAILABLE, and tries again on the next call.
  static const Library& open();

  // "2.28.9"
  [[nodiscard]] std::string version_text() const;
  // Refuses what this NCCL can't do, except that before 2.19 buffers just go unregistered.
  [[nodiscard]] Registration resolve(Registration asked) const;

  int version = 0;

  decltype(&ncclGetErrorString) get_error_string = nullptr;
  decltype(&ncclGetLastError) get_last_error = nullptr;
  decltype(&ncclGetUniqueId) get_unique_id = nullptr;
  decltype(&ncclCommInitRankConfig) init_rank_config = nullptr;
  decltype(&ncclCommGetAsyncError) get_async_error = nullptr;
  decltype(&ncclCommCount) count = nullptr;
  decltype(&ncclCommUserRank) user_rank = nullptr;
  decltype(&ncclCommCuDevice) cu_device = nullptr;
  decltype(&ncclCommDestroy) destroy = nullptr;
  decltype(&ncclCommAbort) abort = nullptr;
  decltype(&ncclGroupStart) group_start = nullptr;
  decltype(&ncclGroupEnd) group_end = nullptr;
  decltype(&ncclAllGather) all_gather = nullptr;
  decltype(&ncclReduceScatter) reduce_scatter = nullptr;
  decltype(&ncclAllReduce) all_reduce = nullptr;
  decltype(&ncclBroadcast) broadcast = nullptr;
  decltype(&ncclReduce) reduce = nullptr;
  decltype(&ncclSend) send = nullptr;
  decltype(&ncclRecv) recv = nullptr;

  // Null before 2.19. These types are spelled out, since older headers lack the functions.
  ncclResult_t (*mem_alloc)(void**, size_t) = nullptr;
  ncclResult_t (*mem_free)(void*) = nullptr;
  ncclResult_t (*register_buffer)(ncclComm_t, void*, size_t, void**) = nullptr;
  ncclResult_t (*deregister_buffer)(ncclComm_t, void*) = nullptr;
  // Null before 2.27.3.
  ncclResult_t (*register_window)(ncclComm_t, void*, size_t, ncclWindow_vidmem**, int) = nullptr;
  ncclResult_t (*deregister_window)(ncclComm_t, ncclWindow_vidmem*) = nullptr;
  // Null before 2.28.7.
  ncclResult_t (*revoke)(ncclComm_t, int) = nullptr;
};

}  // namespace sw::nccl
