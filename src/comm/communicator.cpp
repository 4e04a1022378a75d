// A communicator's memory, waits and state. creation.cpp makes it, and submission.cpp has its
// calls.
#include "comm/communicator.hpp"

#include "comm/communicator_state.hpp"
#include "device/limits.hpp"
#include "device/workers.hpp"

namespace sw {
namespace {

constexpr double kPollSeconds = std::chrono::duration<double>(kPollInterval).count();
// Below this size, asking the system for its free memory would cost more than the allocation.
constexpr std::size_t kCheckedAllocation = std::size_t{16} << 20U;
// NCCL uses the same algorithms for larger calls, so they need no warm-up of their own.
constexpr std::size_t kLargestWarmUp = std::size_t{1} << 30U;

class HostChannel final : public Bootstrap {
 public:
  HostChannel(Communicator& comm, const Label& label) : comm_(comm), label_(label) {}
  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    comm_.host_all_gather(mine, all, bytes, label_);
  }

 private:
  Communicator& comm_;
  const Label& label_;
};

}  // namespace

void Communicator::State::check_failure() {
  // The cancel word need not outlive a communicator that has been closed.
  if (!closed || channel->health().poisoned()) channel->health().check();
}

std::uint64_t Communicator::State::ended_messages() {
  if (message_tickets == 0) return 0;
  const std::lock_guard lock(submit_mutex);
  return message_tickets - (device_transport ? device_transport->unfinished_messages() : 0);
}

void Communicator::State::check() {
  check_failure();
  if (closed) fail(SW_ERROR_ABORTED, "the communicator has been destroyed");
}

Communicator::Communicator(std::unique_ptr<State> state) : state_(std::move(state)) {}

Communicator::~Communicator() { close(); }

int Communicator::rank() const { return state_->membership.rank; }
int Communicator::size() const { return state_->membership.size; }
Device& Communicator::device() const { return *state_->device; }
const Origin& Communicator::origin() const { return state_->membership.origin; }

std::vector<int> Communicator::machines() const {
  return state_->channel->health().roster().machine_numbers();
}

Buffer Communicator::allocate(std::size_t bytes) {
  if (bytes == 0) return {};
  if (device().kind() == DeviceKind::cuda) {
    const std::lock_guard lock(state_->submit_mutex);
    return state_->device_transport ? state_->device_transport->allocate(bytes)
                                    : device().allocate(bytes, Tier::device);
  }
  // Shared memory is not refused when it runs out: the kernel kills some process instead. The
  // bound is the machine's and not this rank's share, since the others may have taken theirs.
  const std::size_t available = bytes < kCheckedAllocation ? bytes : free_memory_bytes();
  if (bytes > available) {
    fail(SW_ERROR_MEMORY, "a buffer needs ", format_bytes(bytes), " of memory but ",
         format_bytes(available), " is available");
  }
  auto shared = std::make_shared<Buffer>();
  state_->channel->with_transport([&](HostTransport& host) { *shared = host.allocate(bytes); });
  if (shared->data() == nullptr) return device().allocate(bytes, Tier::device);

  Buffer counted(shared->data(), bytes, [shared, bytes, ledger = device().ledger()] {
    (*ledger)[Tier::device].subtract(bytes);
  });
  (*device().ledger())[Tier::device].add(bytes);
  return counted;
}

bool Communicator::registers() const {
  return state_->membership.settings.nccl_register != Registration::off;
}

void Communicator::make_window(const Buffer& memory, const Label& label) {
  State& state = *state_;
  const bool asked = state.membership.settings.nccl_register >= Registration::window;
  if (device().kind() != DeviceKind::cuda || !asked || memory.size() == 0) return;
  std::unique_lock lock(state.submit_mutex);
  state.check();
  const std::array<std::uint64_t, 2> mine{state.device_transport->open_windows(), memory.size()};
  lock.unlock();
  auto all = std::vector(static_cast<std::size_t>(size()), mine);
  host_all_gather(&mine, all.data(), sizeof mine, label);
  if (std::ranges::count(all, mine) != size()) {
    return log_warn(label.subject,
                    " goes without a window: only some ranks have freed an earlier one");
  }
  lock.lock();
  state.check();
  state.device_transport->make_window(memory, mine[0]);
}

void Communicator::connect(const Teams& teams, const Label& label) {
  if (device().kind() != DeviceKind::cuda) return;
  check();
  HostChannel channel(*this, label);
  state_->device_transport->connect(teams, channel);
}

void Communicator::warm_up(Workload workload, const Label& label) {
  State& state = *state_;
  const int ranks = workload.teams ? workload.teams->size() : size();
  if (device().kind() != DeviceKind::cuda || ranks == 1 || workload.most == 0) return;
  const Pattern& pattern = pattern_of(workload.kind);
  const int parts =
      (pattern.has(Pattern::kScatters) ? ranks : 0) + (pattern.has(Pattern::kGathers) ? ranks : 0);
  const std::size_t row_bytes =
      static_cast<std::size_t>(std::max(parts, 1)) * size_of(workload.type);
  std::int64_t room = 0;
  agree(label, [&] {
    room = static_cast<std::int64_t>(
        std::min(kLargestWarmUp, device().available_bytes(Tier::device) / 2) / row_bytes);
  });
  host_all_reduce(&room, 1, DType::int64, ReduceOp::min, label);
  if (room == 0) return;
  workload.most = std::min(workload.most, static_cast<std::size_t>(room));

  Buffer scratch;
  agree(label, [&] {
    const std::lock_guard lock(state.submit_mutex);
    state.check();
    scratch = state.device_transport->allocate_scratch(workload.most * row_bytes);
  });
  const std::lock_guard lock(state.submit_mutex);
  state.check();
  state.device_transport->warm_up(workload, scratch);
}

void Communicator::host_all_gather(const void* mine, void* all, std::size_t bytes,
                                   const Label& label) {
  const Collective gather{.kind = CollectiveKind::all_gather,
                          .send = mine,
                          .recv = all,
                          .count = bytes,
                          .type = DType::uint8};
  state_->run_now({&gather, 1}, label, true);
}

void Communicator::host_all_reduce(void* values, std::size_t count, DType type, ReduceOp op,
                                   const Label& label) {
  const Collective reduce{.kind = CollectiveKind::all_reduce,
                          .send = values,
                          .recv = values,
                          .count = count,
                          .type = type,
                          .op = op};
  state_->run_now({&reduce, 1}, label, true);
}

std::vector<std::string> Communicator::host_all_gather(const std::string& mine,
                                                       const Label& label) {
  HostChannel channel(*this, label);
  return gather_texts(channel, size(), mine);
}

void Communicator::agree(const Label& label, const std::function<void()>& work) {
  HostChannel channel(*this, label);
  agree_on(channel, size(), work);
}

void Communicator::wait(Event& event) {
  State& state = *state_;
  try {
    state.check_failure();
    if (!event.done()) {
      const trace::ThreadRange range(state.membership.device.timeline.get(), "wait", "stream");
      while (!event.wait_for(kPollSeconds)) state.check_failure();
    }
    // On CUDA the event also completes if the work was aborted or paired with the wrong call, so
    // success needs the signatures' checks too.
    if (device().kind() == DeviceKind::cuda) {
      state.channel->wait_for(state.tickets, state.ended_messages());
      state.check_failure();
    }
  } catch (...) {
    if (state.channel->health().poisoned()) {
      state.channel->wait_until_idle();
      state.check_failure();
    }
    throw;
  }
}

void Communicator::synchronize(Stream& stream) {
  if (stream.runs_inline()) return;
  const std::unique_ptr<Event> end = device().create_event();
  stream.record(*end);
  wait(*end);
}

void Communicator::drain(Stream& stream) noexcept {
  if (stream.runs_inline()) return;
  try {
    const std::unique_ptr<Event> end = device().create_event();
    stream.record(*end);
    while (!end->wait_for(kPollSeconds)) {
    }
  } catch (...) {
    // A stream that has failed runs nothing more.
    log_debug("drained a failed stream: ", current_error().what());
  }
}

void Communicator::abort(const Error& error) noexcept { state_->channel->health().poison(error); }

std::shared_ptr<const void> Communicator::pass_failures_to(Communicator& wider,
                                                           std::string preface) {
  const auto follower = std::make_shared<const Health::Follower>(
      [channel = wider.state_->channel, before = std::move(preface)](const Error& error) {
        channel->health().poison({error.status(), before + error.what()});
      });
  state_->channel->health().add_follower(follower);
  return follower;
}

void Communicator::check() const { state_->check(); }

void Communicator::probe() const {
  state_->channel->with_transport([](HostTransport& host) { host.probe(); });
  check();
}

void Communicator::close() noexcept {
  State& state = *state_;
  const std::lock_guard lock(state.submit_mutex);
  if (state.closed.exchange(true)) return;
  try {
    state.channel->wait_for(state.tickets, state.message_tickets);
  } catch (...) {
    log_debug("rank ", rank(), " leaves a failed job");
  }
  state.disconnect();
}

bool Communicator::keeps_borrowed() const { return state_->keeps_borrowed; }

sw_comm_info Communicator::info() const {
  const Roster& roster = state_->channel->health().roster();
  return {.size = sizeof(sw_comm_info),
          .rank = rank(),
          .world_size = size(),
          .local_rank = roster.local_rank(),
          .local_size = roster.local_size(),
          .device = static_cast<sw_device_kind>(device().kind()),
          .device_index = device().index(),
          .threads = device().workers().threads(),
          .transport = state_->transport_name};
}

std::uint64_t Communicator::bytes_between_machines() const {
  if (device().kind() == DeviceKind::cuda) return state_->traffic.ring_bytes();
  std::uint64_t bytes = 0;
  state_->channel->with_transport(
      [&](const HostTransport& host) { bytes = host.bytes_between_machines(); });
  return bytes;
}

Counters Communicator::counters() const {
  Counters all{counter("calls", state_->calls.load()),
               counter("pinned_bytes", device().ledger()->pinned().in_use()),
               counter("pageable_bytes", device().ledger()->pageable().in_use())};
  const auto append = [&all](const Counters& more) {
    all.insert(all.end(), more.begin(), more.end());
  };
  append(state_->traffic.counters());
  all.push_back(counter("bytes_between_machines", bytes_between_machines()));
  state_->channel->with_transport([&](const HostTransport& host) { append(host.counters()); });
  const std::lock_guard lock(state_->submit_mutex);
  if (state_->device_transport) append(state_->device_transport->counters());
  return all;
}

}  // namespace sw
