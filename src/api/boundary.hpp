// What every C entry point shares: exceptions become statuses, and handles are checked.
#pragma once

#include <shardwire/shardwire.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/counters.hpp"
#include "base/error.hpp"
#include "comm/communicator.hpp"

namespace sw::api {

// Keeps the exception that is being handled for sw_last_error().
sw_status report_current_error() noexcept;

template <class Body>
sw_status guard(Body&& body) noexcept {
  try {
    body();
    return SW_OK;
  } catch (...) {
    return report_current_error();
  }
}

// Changes in a forked child.
unsigned process_generation();

// The base of every handle.
struct Handle {
  unsigned generation = process_generation();
};

template <class T>
T& checked(T* handle, const char* name) {
  require(handle != nullptr, name, " is null");
  if (handle->generation != process_generation()) {
    fail(SW_ERROR_FORKED, name, " belongs to the parent of this forked process");
  }
  return *handle;
}

template <class T>
T& output(T* pointer, const char* name) {
  require(pointer != nullptr, "the output ", name, " is null");
  return *pointer;
}

// A forked child has none of the handle's threads, so it leaves the handle alone.
template <class T>
sw_status destroy(T* handle) {
  return guard([&] {
    if (handle != nullptr && handle->generation == process_generation()) delete handle;
  });
}

// Refuses a negative count, and one whose bytes no machine could address.
std::size_t to_size(std::int64_t value, const char* name);

// A size-tagged struct may come from a caller that was built against other headers. Its size in the
// first release is the least that it can have, so these numbers stay when a struct grows.
constexpr std::size_t first_size(const sw_comm_config*) { return 96; }
constexpr std::size_t first_size(const sw_comm_info*) { return 48; }
constexpr std::size_t first_size(const sw_partition_config*) { return 56; }
constexpr std::size_t first_size(const sw_tensor_info*) { return 40; }
constexpr std::size_t first_size(const sw_reducer_config*) { return 32; }
constexpr std::size_t first_size(const sw_optimizer_config*) { return 152; }
constexpr std::size_t first_size(const sw_memory_plan*) { return 72; }
constexpr std::size_t first_size(const sw_group_settings*) { return 72; }
constexpr std::size_t first_size(const sw_step_result*) { return 24; }
constexpr std::size_t first_size(const sw_phase*) { return 24; }
constexpr std::size_t first_size(const sw_update_config*) { return 32; }
constexpr std::size_t first_size(const sw_piece*) { return 72; }

void check_struct_size(std::size_t size, std::size_t least, const char* name);
// The init function zeroes the fields that this library lacks. Setting one must not go unnoticed.
void check_unknown_fields(const void* in, std::size_t size, std::size_t known, const char* name);

template <class T>
void write_struct(T value, T* out, std::size_t size, const char* name) {
  require(out != nullptr, name, " is null");
  check_struct_size(size, first_size(out), name);
  value.size = size;
  std::memset(static_cast<void*>(out), 0, size);
  std::memcpy(out, &value, std::min(size, sizeof(T)));
}

// Fields that the caller's struct lacks keep their defaults.
template <class T>
T read_struct(const T* in, T defaults, const char* name) {
  if (in == nullptr) return defaults;
  check_struct_size(in->size, first_size(in), name);
  check_unknown_fields(in, in->size, sizeof(T), name);
  std::memcpy(&defaults, in, std::min(in->size, sizeof(T)));
  return defaults;
}

void read_counter(const Counters& counters, const char* key, std::int64_t* value);
void read_counter_key(const Counters& counters, std::int32_t index, const char** key);

}  // namespace sw::api

struct sw_comm : sw::api::Handle {
  std::shared_ptr<sw::Communicator> comm;
};

struct sw_stream : sw::api::Handle {
  std::shared_ptr<sw::Communicator> comm;
  std::unique_ptr<sw::Stream> stream;
};

namespace sw::api {

// The stream behind a handle, which must be of `comm`'s device; the default stream for null.
Stream& resolve(Communicator& comm, sw_stream* stream);

// Runs body(stream). A null stream means "do it now", so the work is also waited for.
template <class Body>
void on_stream(Communicator& comm, sw_stream* stream, Body&& body) {
  Stream& resolved = resolve(comm, stream);
  body(resolved);
  if (stream == nullptr) comm.synchronize(resolved);
}

}  // namespace sw::api
