#include "staging/transfer.hpp"

#include <algorithm>

#include "device/workers.hpp"

namespace sw {
namespace {

constexpr std::size_t kBounceElements = std::size_t{1} << 18;

// Even after a failure, the stream's work must not outlive the memory that it was given.
void finish(Communicator& comm, Stream& stream) {
  try {
    comm.synchronize(stream);
  } catch (...) {
    comm.drain(stream);
    throw;
  }
}

}  // namespace

void transfer(Communicator& comm, const void* source, DType source_type, void* destination,
              DType destination_type, std::size_t count, Stream& stream) {
  if (count == 0) return;
  Device& device = comm.device();
  const auto copy_now = [&](const void* from, void* to, std::size_t bytes) {
    device.copy(from, to, bytes, stream);
    finish(comm, stream);
  };
  if (source_type == destination_type) {
    if (source != destination) copy_now(source, destination, count * size_of(source_type));
    return;
  }
  std::vector<float> before(std::min(count, kBounceElements));
  std::vector<float> after(before.size());
  for (std::size_t done = 0; done < count; done += before.size()) {
    const std::size_t n = std::min(before.size(), count - done);
    copy_now(element(source, source_type, done), before.data(), n * size_of(source_type));
    cpu::convert({before.data(), source_type, after.data(), destination_type, n});
    copy_now(after.data(), element(destination, destination_type, done),
             n * size_of(destination_type));
  }
}

std::uint64_t fingerprint_now(Communicator& comm, std::span<const ByteSpan> spans, Stream& stream) {
  std::uint64_t result = 0;
  comm.device().fingerprint(spans, &result, stream);
  finish(comm, stream);
  return result;
}

}  // namespace sw
