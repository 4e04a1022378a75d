// The C API's collectives and messages, from their arguments to their submission.
#pragma once

#include "api/boundary.hpp"

namespace sw::api {

// A collective as the caller gave it. With `listed`, the buffers that have parts have counts.
struct CollectiveArguments {
  CollectiveKind kind;
  const void* send = nullptr;
  void* recv = nullptr;
  int64_t count = 0;
  sw_dtype dtype = SW_UINT8;
  sw_op op = SW_SUM;
  int32_t root = 0;
  bool listed = false;
  const int64_t* send_counts = nullptr;
  const int64_t* recv_counts = nullptr;
};

struct MessageArguments {
  bool sends;
  const void* data;
  int64_t count;
  sw_dtype dtype;
  int32_t peer;
};

// These check what they return.
Collective parse(const CollectiveArguments& given, const Communicator& comm);
Message parse(const MessageArguments& given, const Communicator& comm);

// Returns check(). If that throws, `refuse(reason)` lets the call take its number.
template <class Check, class Refuse>
decltype(auto) or_refuse(Communicator& comm, const Check& check, const Refuse& refuse) {
  try {
    return check();
  } catch (...) {
    comm.check();
    refuse(current_error().what());
    throw;
  }
}

}  // namespace sw::api
