#include "simulator/communicator.hpp"

#include <algorithm>
#include <utility>

namespace sw::sim {
namespace {

using State = Communicator::State;

// A real GPU runs a collective while its host does something else, such as wait for a peer.
void run_proxy(const std::shared_ptr<Communicator>& comm) {
  Machine::Lock machine;
  while (!comm->stopped) {
    const std::uint32_t seen = comm->wire->futex();
    bool blocked = false;
    while (!blocked && !comm->queued.empty() && comm->wire->others_wait()) {
      const Mark next = comm->queued.front();
      blocked = !machine->advance(next);
      if (!blocked) comm->queued.pop_front();
    }
    machine.without([&] { comm->wire->sleep(seen, blocked ? 2 : 500); });
  }
}

// `advance` takes the work as far as the other ranks allow, and returns whether it has ended.
void put_on_stream(Machine& machine, const std::shared_ptr<Communicator>& comm,
                   const std::shared_ptr<Stream>& stream, const char* what, Accesses accesses,
                   std::function<bool(Wire&)> advance, bool deaf = false) {
  auto run = [&machine, comm, deaf, advance = std::move(advance)](Accesses&) {
    if (comm->stopped && !deaf) return true;
    const std::uint32_t seen = comm->wire->futex();
    const bool runs = !machine.faults.nccl_stalled && !machine.faults.nccl_broken;
    if (runs && advance(*comm->wire)) return true;
    machine.wait_for_ranks = [wire = comm->wire, seen] { wire->sleep(seen, 2); };
    return false;
  };
  comm->queued.push_back(
      machine.submit(stream, {.what = what,
                              .run = run,
                              .accesses = std::move(accesses),
                              .after = comm->queued.empty() ? Mark{} : comm->queued.back(),
                              .after_is_promised = false}));
}

// A group's collectives run one after the other, and then its messages as one piece of work.
void put_on_streams(Machine& machine, const std::shared_ptr<Communicator>& comm) {
  while (!comm->queued.empty() && comm->queued.front().reached()) comm->queued.pop_front();
  for (auto& [what, transfer, accesses, stream] : comm->collectives) {
    transfer.shape.group_size = comm->collectives.size();
    const bool deaf = ignores_abort(machine, transfer.shape.algorithm);
    put_on_stream(
        machine, comm, stream, what, accesses,
        [state = transfer](Wire& wire) mutable { return wire.advance(state); }, deaf);
    if (deaf && transfer.shape.algorithm == Algorithm::symmetric) {
      comm->deaf_kernel = comm->queued.back();
    }
  }
  if (!comm->messages.empty()) {
    std::vector<Message> messages;
    Accesses accesses;
    for (const Launch<Message>& launch : comm->messages) {
      messages.emplace_back(launch.operation).buffered = machine.draw(1) == 0;
      accesses.push_back(launch.accesses.front());
    }
    put_on_stream(machine, comm, comm->messages.front().stream, "ncclSendRecv", accesses,
                  [messages](Wire& wire) mutable { return wire.advance(messages); });
  }
  drop_group(*comm);
  if (comm->wire->others_wait()) comm->wire->wake_all();
}

// The choice follows the size of the whole group. The thresholds are low enough for small tests.
void choose_algorithms(Communicator& comm) {
  std::size_t bytes = 0;
  for (const Launch<Transfer>& launch : comm.collectives) {
    bytes += launch.operation.shape.count * size_of(launch.operation.shape.type);
  }
  for (Launch<Transfer>& launch : comm.collectives) {
    Shape& shape = launch.operation.shape;
    const bool rooted = shape.kind == Kind::broadcast || shape.kind == Kind::reduce;
    const bool large_floats = bytes >= 16 << 10 && shape.type >= ncclFloat16;
    shape.algorithm = Algorithm::ring;
    if (shape.op == ncclAvg) continue;  // The switch can't scale what it adds.
    if (!rooted && bytes < 512) shape.algorithm = Algorithm::tree;
    if (!rooted && large_floats) shape.algorithm = Algorithm::nvls;
  }
}

// A rank's sends to itself pair with its receives in the same group.
bool own_messages_pair_up(const Communicator& comm) {
  std::array<std::vector<std::size_t>, 2> sizes;
  for (const Launch<Message>& launch : comm.messages) {
    const Message& message = launch.operation;
    if (message.peer == comm.rank) sizes.at(message.sends ? 1 : 0).push_back(message.bytes);
  }
  return sizes[0] == sizes[1];
}

bool take_connection_memory(Machine::Lock& machine) {
  if (machine->bytes_in_use() + kConnectionBytes > machine->faults.device_bytes) return false;
  machine->nccl_bytes += kConnectionBytes;
  ++machine->calls["connect"];
  return true;
}

// An algorithm's first use waits for every rank, and the first message in each direction for its
// peer. Both take device memory. One rank only copies.
ncclResult_t connect(Machine::Lock& machine, Communicator& comm) {
  const auto out_of_memory = [&] {
    return comm.error = refuse(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  };
  for (const Launch<Transfer>& launch : comm.collectives) {
    const Algorithm algorithm = launch.operation.shape.algorithm;
    if (comm.size == 1 || comm.algorithms.contains(algorithm)) continue;
    if (!comm.wire->connect(algorithm)) return ncclInProgress;
    if (!take_connection_memory(machine)) return out_of_memory();
    comm.algorithms.insert(algorithm);
  }
  ncclResult_t result = ncclSuccess;
  for (const Launch<Message>& launch : comm.messages) {
    const Message& message = launch.operation;
    const std::pair channel = message.ends(comm.rank);
    if (message.peer == comm.rank || comm.channels.contains(channel)) continue;
    if (!comm.wire->connect(message)) {
      result = ncclInProgress;
      continue;
    }
    if (!take_connection_memory(machine)) return out_of_memory();
    comm.channels.insert(channel);
  }
  return result;
}

ncclResult_t begin(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm, State state) {
  comm->state = state;
  if (!comm->blocking) {
    comm->polls_left = machine->draw(1);
    if (state == State::launching) ++machine->calls["launch thread"];
    return ncclInProgress;
  }
  comm->in_blocking_call = true;
  ncclResult_t result = ncclInProgress;
  while ((result = progress(machine, comm)) == ncclInProgress) machine.nap();
  comm->in_blocking_call = false;
  return result;
}

Accesses accesses_of(const Communicator& comm, const Transfer& transfer) {
  const Shape& shape = transfer.shape;
  const std::size_t part = shape.count * size_of(shape.type);
  const bool root = shape.root == comm.rank;
  Access in = reads(transfer.send, shape.kind == Kind::broadcast && !root ? 0 : part);
  Access out = writes(transfer.recv, shape.kind == Kind::reduce && !root ? 0 : part);
  bool in_place = in.begin == out.begin;
  if (shape.kind == Kind::all_gather) {
    out.end = out.begin + comm.size * part;
    in_place = in.begin == out.begin + comm.rank * part;
  } else if (shape.kind == Kind::reduce_scatter) {
    in.end = in.begin + comm.size * part;
    in_place = out.begin == in.begin + comm.rank * part;
  }
  if (!in_place && first_conflict({in}, {out}) != 0) violation("a collective's buffers overlap");
  return {in, out};
}

// The checks that collectives and messages share.
template <class Operation>
ncclResult_t admit(Machine::Lock& machine, const Communicator& comm, Launch<Operation>& launch,
                   cudaStream_t stream) {
  if (comm.revoked) return refuse(ncclInvalidUsage, "the communicator was revoked");
  if (comm.state != State::ready || comm.stopped) {
    violation("a call is made on a communicator that is not ready");
  }
  launch.stream = machine->resolve(stream, comm.device);
  if (launch.stream->device != comm.device) violation("an NCCL call's stream is of another GPU");
  const auto conflicts = [&](const auto& other) {
    return first_conflict(other.accesses, launch.accesses) != 0;
  };
  if (std::ranges::any_of(comm.collectives, conflicts) ||
      std::ranges::any_of(comm.messages, conflicts)) {
    violation("calls of one group, which run at once, touch the same bytes");
  }
  return ncclSuccess;
}

}  // namespace

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

std::shared_ptr<Communicator> checked(ncclComm_t handle) {
  const auto found = registry().handles.find(handle);
  if (found == registry().handles.end()) violation("an ncclComm_t is used that does not exist");
  return found->second;
}

ncclResult_t refuse(ncclResult_t result, std::string why) {
  registry().last_error = std::move(why);
  return result;
}

int version(const Machine::Lock& machine) {
  return machine->faults.nccl_version != 0 ? machine->faults.nccl_version : NCCL_VERSION_CODE;
}

ncclResult_t start(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm) {
  comm->proxy = std::thread(run_proxy, comm);
  return begin(machine, comm, State::starting);
}

ncclResult_t add(Machine::Lock& machine, Communicator& comm, Launch<Transfer> launch,
                 cudaStream_t stream) {
  Shape& shape = launch.operation.shape;
  if (shape.op == ncclAvg && (shape.type != ncclFloat32 || comm.size == 1)) {
    violation("ncclAvg rounds 1/W to the type, and can skip elements with one rank");
  }
  if (shape.root < 0 || shape.root >= comm.size) return refuse(ncclInvalidArgument, "invalid root");
  launch.accesses = accesses_of(comm, launch.operation);
  shape.registered = std::ranges::any_of(comm.registrations, [&](const auto& entry) {
    return first_conflict({entry.second}, launch.accesses) != 0;
  });
  const ncclResult_t result = admit(machine, comm, launch, stream);
  if (result == ncclSuccess && shape.count > 0) comm.collectives.push_back(std::move(launch));
  return result;
}

// An empty message is a message all the same: its peer must make it too.
ncclResult_t add(Machine::Lock& machine, Communicator& comm, Launch<Message> launch,
                 cudaStream_t stream) {
  const Message& message = launch.operation;
  if (message.peer < 0 || message.peer >= comm.size) {
    return refuse(ncclInvalidArgument, "invalid peer");
  }
  launch.accesses = {(message.sends ? reads : writes)(message.data, message.bytes)};
  const ncclResult_t result = admit(machine, comm, launch, stream);
  if (result != ncclSuccess) return result;
  if (!comm.messages.empty() && comm.messages.front().stream != launch.stream) {
    violation("a group's messages on several streams are not modelled");
  }
  comm.messages.push_back(std::move(launch));
  return ncclSuccess;
}

ncclResult_t launch_group(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm) {
  if (machine->faults.context_broken) {
    comm->error = refuse(ncclUnhandledCudaError, "Cuda failure 700 'an illegal memory access'");
  }
  if (!own_messages_pair_up(*comm)) {
    drop_group(*comm);
    return refuse(ncclInvalidUsage, "a send to self has no matching receive");
  }
  choose_algorithms(*comm);
  for (Launch<Transfer>& launch : comm->collectives) use_windows(machine, *comm, launch);
  return begin(machine, comm, State::launching);
}

void drop_group(Communicator& comm) {
  comm.collectives.clear();
  comm.messages.clear();
}

ncclResult_t progress(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm) {
  if (machine->faults.nccl_broken && comm->error == ncclSuccess) {
    comm->error = refuse(ncclSystemError, "a simulated network failure");
  }
  if (comm->error != ncclSuccess) return comm->error;
  if (comm->state == State::ready) return ncclSuccess;
  if (comm->stopped) return refuse(ncclInternalError, "the call was interrupted");
  if (comm->polls_left-- > 0) return ncclInProgress;
  if (!comm->blocking && version(machine) / 100 == 226) return ncclInProgress;  // 2.26 may hang.
  Wire& wire = *comm->wire;
  if (comm->state == State::starting) {
    if (!wire.all_reached(Wire::joined)) return ncclInProgress;
    if (wire.twin() >= 0) return comm->error = refuse(ncclInvalidUsage, "Duplicate GPU detected");
  } else if (const std::optional<Window>& offer = comm->offer) {
    const std::size_t bytes = offer->memory.end - offer->memory.begin;
    if (!wire.offer_window(comm->windows_offered, offer->place, bytes)) return ncclInProgress;
    comm->offer.reset();
  } else {
    if (const ncclResult_t result = connect(machine, *comm); result != ncclSuccess) return result;
    put_on_streams(*machine.operator->(), comm);
  }
  comm->state = State::ready;
  return ncclSuccess;
}

void stop(Machine::Lock& machine, Communicator& comm) {
  comm.stopped = true;
  comm.queued.clear();
  drop_group(comm);
  machine->wait_for_ranks = nullptr;  // It may hold the wire.
  Wire& wire = *comm.wire;
  wire.reach(Wire::left);
  machine.without([&] {
    if (comm.proxy.joinable()) comm.proxy.join();
    for (std::uint32_t seen = wire.futex(); wire.others_remain(); seen = wire.futex()) {
      wire.sleep(seen, 10);
    }
  });
}

ncclResult_t free_handle(Machine::Lock& machine, ncclComm_t handle) {
  const auto comm = checked(handle);
  // Aborting under a launch that waits is PyTorch's practice, and the only way without a revoke.
  const bool excused = comm->state == State::launching && version(machine) < 22807;
  if (comm->in_group || comm->in_revoke || (comm->in_blocking_call && !excused)) {
    violation("a communicator is freed during another call");
  }
  registry().handles.erase(handle);
  machine->held.registrations -= comm->registrations.size() + comm->windows.size();
  stop(machine, *comm);
  machine.finish(std::exchange(comm->deaf_kernel, {}));  // NCCL waits for its kernels.
  machine->nccl_bytes -= (comm->algorithms.size() + comm->channels.size()) * kConnectionBytes;
  --machine->held.communicators;
  return ncclSuccess;
}

}  // namespace sw::sim
