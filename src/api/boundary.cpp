#include "api/boundary.hpp"

#include <pthread.h>

#include <atomic>

namespace sw::api {
namespace {

constexpr std::int64_t kMaxSize = std::int64_t{1} << 56;
constexpr std::size_t kMaxStructSize = 4096;

std::string& last_error() {
  thread_local std::string message;
  return message;
}

}  // namespace

sw_status report_current_error() noexcept {
  try {
    const Error error = current_error();
    last_error() = error.what();
    return error.status();
  } catch (...) {
    last_error() = "out of memory";  // Short enough to need no allocation.
    return SW_ERROR_MEMORY;
  }
}

unsigned process_generation() {
  static std::atomic<unsigned> generation{0};
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

std::size_t to_size(std::int64_t value, const char* name) {
  require(value >= 0, name, " is negative: ", value);
  require(value <= kMaxSize, name, " is ", value, ", above the limit of 2^56");
  return static_cast<std::size_t>(value);
}

void check_struct_size(std::size_t size, std::size_t least, const char* name) {
  require(size >= least && size <= kMaxStructSize, name, " has size ", size, ", but at least ",
          least, " and at most ", kMaxStructSize,
          " is expected; pass sizeof, and fill a config with its init function");
}

void check_unknown_fields(const void* in, std::size_t size, std::size_t known, const char* name) {
  for (std::size_t at = known; at < size; ++at) {
    require(static_cast<const char*>(in)[at] == 0, name, " sets a field at byte ", at,
            ", which needs a newer version of the library");
  }
}

void read_counter(const Counters& counters, const char* key, std::int64_t* value) {
  require(key != nullptr, "key is null");
  std::string known;
  for (const Counter& entry : counters) {
    if (std::strcmp(entry.key, key) == 0) {
      output(value, "value") = entry.value;
      return;
    }
    known += cat(known.empty() ? "" : ", ", entry.key);
  }
  fail(SW_ERROR_ARGUMENT, "there is no counter \"", key, "\"; the keys are ", known);
}

void read_counter_key(const Counters& counters, std::int32_t index, const char** key) {
  const std::size_t position = to_size(index, "index");
  output(key, "key") = position < counters.size() ? counters[position].key : nullptr;
}

Stream& resolve(Communicator& comm, sw_stream* stream) {
  Device& device = comm.device();
  if (stream == nullptr) return device.default_stream();
  const Device& other = checked(stream, "stream").comm->device();
  require(other.kind() == device.kind() && other.index() == device.index(),
          "the stream belongs to another device than the communicator");
  return *stream->stream;
}

}  // namespace sw::api

const char* sw_last_error(void) { return sw::api::last_error().c_str(); }
