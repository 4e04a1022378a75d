#include "simulator/machine.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>

#include "simulator/sites.hpp"

namespace sw::sim {
namespace {

bool forked = false;

void join(VectorClock& clock, const VectorClock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (std::size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

std::uint64_t known(const VectorClock& clock, const Stream& stream) {
  return stream.id < clock.size() ? clock[stream.id] : 0;
}

std::string describe(const Stream& stream, const Stream::Entry& entry) {
  return std::string(entry.work.what) + " on stream " + std::to_string(stream.id) + entry.origin;
}

}  // namespace

bool Mark::reached() const { return !stream || stream->ended >= position; }

Machine::Machine() {
  const char* seed = std::getenv("SHARDWIRE_SIM_SEED");
  set_seed(seed != nullptr ? std::strtoull(seed, nullptr, 10) : 0);
  for (int device = 0; device < kDevices; ++device) legacy_streams_.at(device) = add_stream(device);
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

Machine& Machine::instance() {
  static auto* const machine = new Machine;
  return *machine;
}

bool Machine::inherited() { return forked; }

Machine::Lock::Lock() : machine_(instance()) {
  if (forked) violation("CUDA or NCCL is used in a process that was forked after CUDA had started");
  lock_ = std::unique_lock(machine_.mutex_);
}

void Machine::Lock::without(const std::function<void()>& action) {
  machine_.memory.close();
  lock_.unlock();
  action();
  lock_.lock();
}

void Machine::Lock::nap() {
  const auto wait = std::exchange(machine_.wait_for_ranks, nullptr);
  without(wait ? wait : [] { std::this_thread::sleep_for(std::chrono::microseconds(200)); });
}

void Machine::Lock::finish(const Mark& mark) {
  while (!machine_.advance(mark)) nap();
}

void Machine::set_seed(std::uint64_t seed) {
  seed_ = seed;
  random_.seed(seed);
}

int Machine::draw(int most) {
  // Ranks have different devices, and so different schedules.
  return seed_ == 0 ? most : static_cast<int>((random_() >> current_device()) % (most + 1));
}

int Machine::enter(std::string_view function) {
  const auto counted = calls.find(function);
  ++(counted != calls.end() ? counted->second : calls[std::string(function)]);
  stir();
  const auto planned = faults.calls.find(function);
  if (planned == faults.calls.end() || planned->second.skip-- > 0) return 0;
  return faults.calls.extract(planned).mapped().code;
}

// Seeds differ in how far the GPU lags behind the host, as real programs do.
void Machine::stir() {
  if (seed_ == 0) return;
  constexpr std::array kRarity{0, 3, 24};
  if (draw(kRarity.at(seed_ % kRarity.size())) != 0) return;
  for (int steps = draw(4); steps > 0; --steps) {
    std::vector<Stream*> busy;
    for (const auto& stream : streams_) {
      if (!stream->queue.empty()) busy.push_back(stream.get());
    }
    if (busy.empty()) return;
    step(*busy[draw(static_cast<int>(busy.size()) - 1)], false);
  }
}

std::shared_ptr<Stream> Machine::add_stream(int device) {
  auto stream = std::make_shared<Stream>();
  stream->id = next_stream_++;
  stream->device = device;
  return streams_.emplace_back(stream);
}

std::shared_ptr<Stream> Machine::resolve(cudaStream_t handle, int current_device) {
  if (handle == nullptr || handle == cudaStreamLegacy) return legacy_streams_.at(current_device);
  const auto found = handles.find(handle);
  if (found == handles.end()) violation("a stream is used that does not exist");
  return found->second;
}

std::size_t Machine::bytes_in_use() const { return memory.bytes_on(current_device()) + nccl_bytes; }

Mark Machine::end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->submitted, stream->clock};
}

std::vector<Mark> Machine::ends_on(int device) const {
  std::vector<Mark> ends;
  for (const auto& stream : streams_) {
    if (stream->device == device) ends.push_back(end_of(stream));
  }
  return ends;
}

Mark Machine::submit(const std::shared_ptr<Stream>& stream, Work work) {
  join(stream->clock, host_clock_);
  if (work.after_is_promised) join(stream->clock, work.after.clock);
  stream->clock.resize(std::max(stream->clock.size(), stream->id + 1));
  stream->clock[stream->id] = ++stream->submitted;
  std::optional<std::size_t> activity;
  if (journal && *work.what != '\0') {
    activity = journal->size();
    journal->push_back({work.what, stream->id, ++time_});
  }
  stream->queue.push_back(
      {std::move(work), stream->submitted, stream->clock, stack_if_wanted(), activity});
  return end_of(stream);
}

bool Machine::step(Stream& stream, bool chase) {
  Stream::Entry& entry = stream.queue.front();
  Work& work = entry.work;
  if (!faults.context_broken) {
    while (!work.after.reached()) {
      if (!chase || !step(*work.after.stream, true)) return false;
    }
    for (const Access& access : work.accesses) require_reachable(access, stream.device, work.what);
    if (*work.what != '\0') memory.open();
    if (work.run && !work.run(work.accesses)) return false;
    check_races(stream, entry);
  }
  if (entry.activity) {
    Activity& activity = journal->at(*entry.activity);
    activity.ended = ++time_;
    for (const Access& access : work.accesses) {
      (access.write ? activity.bytes_written : activity.bytes_read) += access.end - access.begin;
    }
  }
  stream.ended = entry.position;
  work.run = nullptr;
  work.after = {};
  if (!work.accesses.empty()) stream.history.push_back(std::move(entry));
  stream.queue.pop_front();
  return true;
}

bool Machine::advance(const Mark& mark) {
  for (stir(); !mark.reached(); stir()) {
    if (!step(*mark.stream, true)) return false;
  }
  return true;
}

void Machine::learn(const Mark& mark) {
  join(host_clock_, mark.clock);
  if (!std::ranges::all_of(streams_, [](const auto& stream) { return stream->queue.empty(); })) {
    return;
  }
  for (const auto& stream : streams_) {
    auto& history = stream->history;
    while (!history.empty() && history.front().position <= known(host_clock_, *stream)) {
      history.pop_front();
    }
  }
  std::erase_if(streams_, [](const auto& stream) {
    return stream.use_count() == 1 && stream->history.empty();
  });
}

void Machine::forget(const Region& region) {
  for (const auto& stream : streams_) {
    for (Stream::Entry& entry : stream->history) {
      std::erase_if(entry.work.accesses, [&](const Access& access) {
        return access.begin >= region.begin && access.begin < region.end;
      });
    }
  }
}

// This finds a missing wait whether or not this seed's order makes it matter.
void Machine::check_races(const Stream& stream, const Stream::Entry& entry) const {
  if (entry.work.accesses.empty()) return;
  for (const auto& other : streams_) {
    for (auto earlier = other->history.rbegin();
         earlier != other->history.rend() && earlier->position > known(entry.clock, *other);
         ++earlier) {
      if (first_conflict(earlier->work.accesses, entry.work.accesses) == 0) continue;
      violation("a race: nothing orders " + describe(*other, *earlier) + " and " +
                describe(stream, entry) + ", and one writes what the other touches. " +
                "SHARDWIRE_SIM_STACKS=1 gives addresses for addr2line -ipe");
    }
  }
}

void Machine::require_reachable(const Access& access, int device, const char* what) const {
  if (access.begin == access.end) return;
  const Region* region = memory.find(reinterpret_cast<const void*>(access.begin));
  const char* problem = nullptr;
  if (region == nullptr) {
    problem = "pageable or freed memory";
  } else if (access.end > region->end) {
    problem = "past the end of an allocation";
  } else if (region->device != Region::kPinned && region->device != device &&
             !std::string_view(what).starts_with("copy")) {
    problem = "the memory of another GPU";
  }
  if (problem == nullptr) return;
  violation(std::string(what) + (access.write ? " writes " : " reads ") + problem);
}

void set_seed(std::uint64_t seed) { Machine::Lock()->set_seed(seed); }
void fail_call(const std::string& function, int code, int skip) {
  Machine::Lock()->faults.calls[function] = {code, skip};
}
void set_device_bytes(std::size_t bytes) { Machine::Lock()->faults.device_bytes = bytes; }
void deny_pinning() { Machine::Lock()->faults.pinning_denied = true; }
void break_context() { Machine::Lock()->faults.context_broken = true; }
void break_nccl() { Machine::Lock()->faults.nccl_broken = true; }
void stall_nccl() { Machine::Lock()->faults.nccl_stalled = true; }
void set_nccl_version(int code) { Machine::Lock()->faults.nccl_version = code; }
void set_driver_version(int code) { Machine::Lock()->faults.driver_version = code; }
void set_runtime_major(int major) { Machine::Lock()->faults.runtime_major = major; }
std::size_t calls_of(const std::string& function) { return Machine::Lock()->calls[function]; }
std::vector<Activity> journal() { return Machine::Lock()->journal.value(); }

void start_journal() {
  const Machine::Lock machine;
  if (!machine->journal) machine->journal.emplace();
}

Holdings holdings() {
  const Machine::Lock machine;
  Holdings held = machine->held;
  held.allocations = machine->memory.count(false);
  held.pinned = machine->memory.count(true);
  held.streams = machine->handles.size();
  return held;
}

}  // namespace sw::sim
