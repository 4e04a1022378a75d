// The simulated GPUs of one process: streams of work, the order in which it runs, and a check that
// no two pieces which may run at once touch the same bytes.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>

#include "simulator/memory.hpp"
#include "simulator/simulator.hpp"

namespace sw::sim {

// For each stream, how much of its work is certain to have ended.
using VectorClock = std::vector<std::uint64_t>;

struct Stream;

// The end of some work.
struct Mark {
  std::shared_ptr<Stream> stream;  // Null for no work at all.
  std::uint64_t position = 0;
  VectorClock clock;

  [[nodiscard]] bool reached() const;
};

struct Work {
  const char* what = "";
  // Returns false while it waits for other ranks. It may add to its accesses.
  std::function<bool(Accesses&)> run{};
  Accesses accesses{};
  Mark after{};
  // Whether the program may rely on `after`, or it is only how the hardware happens to behave.
  bool after_is_promised = true;
};

struct Stream {
  struct Entry {
    Work work;
    std::uint64_t position;
    VectorClock clock;
    std::string origin;
    std::optional<std::size_t> activity;
  };

  std::size_t id = 0;
  int device = 0;
  std::uint64_t submitted = 0;
  std::uint64_t ended = 0;
  VectorClock clock;
  std::deque<Entry> queue;
  std::deque<Entry> history;  // What has ended, as long as later work could race with it.
};

struct Faults {
  struct Planned {
    int code;
    int skip;
  };
  std::map<std::string, Planned, std::less<>> calls;
  std::size_t device_bytes = std::size_t{16} << 30;
  bool pinning_denied = false;
  bool context_broken = false;
  bool nccl_broken = false;
  bool nccl_stalled = false;
  int nccl_version = 0;  // 0: the header's.
  int driver_version = CUDART_VERSION;
  int runtime_major = CUDART_VERSION / 1000;  // It runs on any driver of that major version.
};

class Machine {
 public:
  // The machine, locked. Device memory faults again once this ends.
  class Lock {
   public:
    Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { machine_.memory.close(); }

    Machine* operator->() const { return &machine_; }
    // Runs `action` without the lock.
    void without(const std::function<void()>& action);
    // Sleeps briefly, or until another rank has done what the last blocked work waited for.
    void nap();
    // Blocks until the work up to `mark` has ended.
    void finish(const Mark& mark);

   private:
    Machine& machine_;
    std::unique_lock<std::mutex> lock_;
  };

  // Whether this process was forked from one that had started the machine.
  static bool inherited();

  // Counts a call, lets some work run, and returns the code with which it must fail, or 0.
  int enter(std::string_view function);
  void set_seed(std::uint64_t seed);
  [[nodiscard]] std::uint64_t seed() const { return seed_; }
  // From 0 to `most`, and `most` itself with seed 0.
  int draw(int most);

  std::shared_ptr<Stream> add_stream(int device);
  std::shared_ptr<Stream> resolve(cudaStream_t handle, int current_device);
  [[nodiscard]] std::vector<Mark> ends_on(int device) const;
  static Mark end_of(const std::shared_ptr<Stream>& stream);

  Mark submit(const std::shared_ptr<Stream>& stream, Work work);
  // Runs what `mark` depends on, as far as other ranks allow. Returns whether it was reached.
  bool advance(const Mark& mark);
  // The host has seen `mark` end, so all that it submits from now on comes after it.
  void learn(const Mark& mark);
  // Drops the history of memory that is freed, so that its next owner starts afresh.
  void forget(const Region& region);

  // On the current device.
  [[nodiscard]] std::size_t bytes_in_use() const;

  // Ends the process unless `device` can reach these bytes.
  void require_reachable(const Access& access, int device, const char* what) const;

  Memory memory;
  Faults faults;
  Holdings held;
  std::size_t nccl_bytes = 0;  // The device memory of NCCL's connections.
  std::map<std::string, std::size_t, std::less<>> calls;
  std::optional<std::vector<Activity>> journal;
  std::map<cudaStream_t, std::shared_ptr<Stream>> handles;
  // Set by work that waits for other ranks: sleeps until one of them has moved.
  std::function<void()> wait_for_ranks;

 private:
  Machine();
  static Machine& instance();

  bool step(Stream& stream, bool chase);
  void stir();
  void check_races(const Stream& stream, const Stream::Entry& entry) const;

  std::mutex mutex_;
  std::uint64_t seed_ = 0;
  std::mt19937_64 random_;
  std::uint64_t time_ = 0;
  std::size_t next_stream_ = 0;
  std::vector<std::shared_ptr<Stream>> streams_;
  std::array<std::shared_ptr<Stream>, kDevices> legacy_streams_;
  VectorClock host_clock_;
};

// The device of the calling thread's context.
int current_device();

}  // namespace sw::sim
