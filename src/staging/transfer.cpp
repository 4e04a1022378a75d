#include "staging/transfer.hpp"

namespace sw {
namespace {

// Even after a failure, the stream's work must not outlive the memory that it was given.
template <class Enqueue>
void run_now(Communicator& comm, Stream& stream, const Enqueue& enqueue) {
  try {
    enqueue(comm.device());
    comm.synchronize(stream);
  } catch (...) {
    comm.drain(stream);
    throw;
  }
}

}  // namespace

void transfer(Communicator& comm, const void* source, DType source_type, void* destination,
              DType destination_type, std::size_t count, Stream& stream) {
  const bool converts = source_type != destination_type;
  if (count == 0 || (!converts && source == destination)) return;
  run_now(comm, stream, [&](Device& device) {
    if (!converts) return device.copy(source, destination, count * size_of(source_type), stream);
    device.copy_converting({source, source_type, destination, destination_type, count}, stream);
  });
}

std::uint64_t fingerprint_now(Communicator& comm, std::span<const ByteSpan> spans, Stream& stream) {
  std::uint64_t result = 0;
  run_now(comm, stream, [&](Device& device) { device.fingerprint(spans, &result, stream); });
  return result;
}

}  // namespace sw
