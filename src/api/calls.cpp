#include "api/calls.hpp"

#include "comm/calls/checks.hpp"

namespace sw::api {
namespace {

std::vector<std::size_t> starts_of(const int64_t* counts, int size, const char* name) {
  require(counts != nullptr, name, " is null");
  std::vector<std::size_t> starts(size + 1);
  for (int rank = 0; rank < size; ++rank) {
    require(counts[rank] >= 0, "an entry of ", name, " is negative: ", counts[rank]);
    starts[rank + 1] = starts[rank] + static_cast<std::size_t>(counts[rank]);
    require(starts[rank + 1] <= kMaxBufferBytes, "the sum of ", name,
            " overflows the limit of 2^56");
  }
  return starts;
}

}  // namespace

Collective parse(const CollectiveArguments& given, const Communicator& comm) {
  Collective collective;
  collective.kind = given.kind;
  collective.send = given.send;
  collective.recv = given.recv;
  collective.count = to_size(given.count, "count");
  collective.type = to_dtype(given.dtype);
  collective.op = to_op(given.op);
  collective.root = given.root;
  if (given.listed) {
    const bool scatters = collective.pattern().has(Pattern::kScatters);
    const bool gathers = collective.pattern().has(Pattern::kGathers);
    if (scatters) {
      collective.send_starts =
          starts_of(given.send_counts, comm.size(), gathers ? "send_counts" : "counts");
    }
    if (gathers) {
      collective.recv_starts =
          starts_of(given.recv_counts, comm.size(), scatters ? "recv_counts" : "counts");
    }
  }
  check_collective(collective, comm.rank(), comm.size(), comm.device());
  return collective;
}

Message parse(const MessageArguments& given, const Communicator& comm) {
  const Message message{given.sends, given.peer, const_cast<void*>(given.data),
                        to_size(given.count, "count"), to_dtype(given.dtype)};
  check_message(message, comm.size(), comm.device());
  return message;
}

}  // namespace sw::api
