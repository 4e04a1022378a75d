#include <algorithm>
#include <cstring>
#include <vector>

#include "comm/transports/ucx/algorithms.hpp"

namespace sw::ucx {
namespace {

// Every rank gets every block, so both one block and their total must be small.
constexpr std::size_t kMaxBlockBytes = std::size_t{16} << 10;
constexpr std::size_t kMaxTotalBytes = std::size_t{4} << 20;
constexpr std::size_t kHeaderBytes = sizeof(Signature);
constexpr std::size_t kElementAlignment = 8;

// The bytes that `rank` puts into a collective.
std::size_t input_bytes(const Collective& collective, int rank, int size) {
  const std::size_t element = size_of(collective.type);
  switch (collective.kind) {
    case CollectiveKind::all_gather:
      return count_of(collective, rank) * element;
    case CollectiveKind::reduce_scatter:
      return (offset_of(collective, size - 1) + count_of(collective, size - 1)) * element;
    case CollectiveKind::all_reduce:
      return collective.count * element;
    case CollectiveKind::broadcast:
      return rank == collective.root ? collective.count * element : 0;
    case CollectiveKind::barrier:
      break;
  }
  return 0;
}

// The bytes that a collective takes in a block, which are the same for all ranks.
std::size_t room_for(const Collective& collective, int size) {
  const auto& counts = collective.counts;
  const int largest = counts.empty()
                          ? collective.root
                          : static_cast<int>(std::ranges::max_element(counts) - counts.begin());
  return round_up(input_bytes(collective, largest, size), kElementAlignment);
}

void copy_bytes(const void* source, void* destination, std::size_t bytes) {
  if (bytes > 0) std::memcpy(destination, source, bytes);
}

// `inputs` has each rank's input.
void finish(const Collective& collective, std::vector<const void*>& inputs, int rank,
            Workers& workers) {
  const std::size_t element = size_of(collective.type);
  switch (collective.kind) {
    case CollectiveKind::all_gather: {
      auto* output = static_cast<std::byte*>(collective.recv);
      for (int peer = 0; peer < std::ssize(inputs); ++peer) {
        const std::size_t bytes = count_of(collective, peer) * element;
        copy_bytes(inputs[peer], output, bytes);
        output += bytes;
      }
      break;
    }
    case CollectiveKind::reduce_scatter: {
      const std::size_t offset = offset_of(collective, rank) * element;
      for (const void*& input : inputs) input = static_cast<const std::byte*>(input) + offset;
      workers.reduce(reduction_of(collective, inputs, collective.recv, count_of(collective, rank)));
      break;
    }
    case CollectiveKind::all_reduce:
      workers.reduce(reduction_of(collective, inputs, collective.recv, collective.count));
      break;
    case CollectiveKind::broadcast:
      copy_bytes(inputs[collective.root], collective.recv, collective.count * element);
      break;
    case CollectiveKind::barrier:
      break;
  }
}

}  // namespace

BruckAllGather::BruckAllGather(int size)
    : max_block_bytes_(std::min(kMaxBlockBytes, kMaxTotalBytes / size)),
      blocks_(kHeaderBytes + max_block_bytes_ * size),
      inbox_(kHeaderBytes + max_block_bytes_ * (size / 2)) {}

bool BruckAllGather::run(Exchange& exchange, Workers& workers) {
  const int rank = exchange.rank();
  const int size = exchange.size();
  const Call& call = exchange.call();
  std::size_t block_bytes = 0;
  for (const Collective& collective : call.group) block_bytes += room_for(collective, size);
  const bool small = block_bytes <= max_block_bytes_;

  std::memset(blocks_.data(), 0, kHeaderBytes + (small ? block_bytes : 0));
  (new (blocks_.data()) Signature{})->assign(call.signature);
  if (!small) {
    circulate(exchange, 0);
    return false;
  }

  std::byte* place = blocks_.data() + kHeaderBytes;
  for (const Collective& collective : call.group) {
    copy_bytes(collective.send, place, input_bytes(collective, rank, size));
    place += room_for(collective, size);
  }
  circulate(exchange, block_bytes);

  place = blocks_.data() + kHeaderBytes;
  std::vector<const void*> inputs(size);
  for (const Collective& collective : call.group) {
    for (int peer = 0; peer < size; ++peer) {
      inputs[peer] = place + (peer - rank + size) % size * block_bytes;
    }
    finish(collective, inputs, rank, workers);
    place += room_for(collective, size);
  }
  return true;
}

// A rank starts a round only if all that it has heard so far matches its own
// call, so one that gets through the last round knows that every rank matches. The inbox holds the
// largest message that any call could bring.
void BruckAllGather::circulate(Exchange& exchange, std::size_t block_bytes) {
  const int rank = exchange.rank();
  const int size = exchange.size();
  Worker& worker = exchange.worker();
  for (int held = 1; held < size; held *= 2) {
    const std::size_t bytes = std::min(held, size - held) * block_bytes;
    const int source = (rank + held) % size;
    worker.receive(source, Phase::bruck, inbox_.data(), inbox_.size());
    const Ticket arrival = worker.ticket();
    worker.send((rank - held + size) % size, Phase::bruck, blocks_.data(), kHeaderBytes + bytes);
    exchange.wait(arrival);

    Signature theirs{};
    std::memcpy(&theirs, inbox_.data(), kHeaderBytes);
    exchange.compare(source, theirs);
    copy_bytes(inbox_.data() + kHeaderBytes, blocks_.data() + kHeaderBytes + held * block_bytes,
               bytes);
  }
  exchange.all_arrived();
  exchange.wait(worker.ticket());
}

}  // namespace sw::ucx
