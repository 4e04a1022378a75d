// How ranks find each other. A bootstrap lives only while a communicator is being made.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/settings.hpp"

namespace sw {

// How many seconds a wait may last, and the caller's cancel word, which ends it early.
struct WaitLimits {
  double timeout = 0;
  const volatile std::int32_t* cancel = nullptr;
  double silence = kDefaultSilence;  // For a machine that acknowledges nothing.
  double notice = 10;  // After this long, a rank that is starting says whom it waits for.

  // Throws SW_ERROR_ABORTED once the word is set.
  void check_cancel() const;
};

// No wait sleeps for longer than this without looking at the cancel word and at its peers.
inline constexpr std::chrono::milliseconds kPollInterval{50};

class Deadline {
 public:
  explicit Deadline(double seconds) : seconds_(seconds) {}
  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  [[nodiscard]] bool expired() const { return elapsed() >= seconds_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double seconds_;
};

// Says once what a starting rank waits for, so that the job doesn't seem to hang.
class WaitNotice {
 public:
  WaitNotice(int rank, const WaitLimits& limits) : rank_(rank), limits_(limits) {}
  [[nodiscard]] bool due(const Deadline& wait) const {
    return !given_ && wait.elapsed() >= limits_.notice;
  }
  // `advice` may be empty.
  void give(const std::string& awaited, const std::string& advice);

 private:
  int rank_;
  WaitLimits limits_;
  bool given_ = false;
};

// The config, the settings and the launcher's environment, resolved and checked.
struct JobOptions {
  int rank = 0;
  int size = 1;
  std::string name;     // The same on all ranks, whatever their machines.
  std::string address;  // Empty for a job on one machine.
  std::string token;    // May be empty.
  WaitLimits limits;
};

class Bootstrap {
 public:
  virtual ~Bootstrap() = default;
  // Gives every rank each rank's `bytes` bytes, in rank order. Collective; blocks. Throws when a
  // rank is gone, late or cancelled.
  virtual void all_gather(const void* mine, void* all, std::size_t bytes) = 0;
};

// Returns each rank's `mine`, in rank order. Their lengths may differ.
std::vector<std::string> gather_texts(Bootstrap& bootstrap, int size, const std::string& mine);

// Runs `work`. If it throws on any rank, every rank throws the lowest such rank's error.
void agree_on(Bootstrap& bootstrap, int size, const std::function<void()>& work);

template <class Plain>
std::vector<Plain> gather_values(Bootstrap& bootstrap, int size, const Plain& mine) {
  std::vector<Plain> all(static_cast<std::size_t>(size));
  bootstrap.all_gather(&mine, all.data(), sizeof(Plain));
  return all;
}

// These block until all ranks have joined.
std::unique_ptr<Bootstrap> meet_on_this_machine(const JobOptions& job);
std::unique_ptr<Bootstrap> meet_at_address(const JobOptions& job);

}  // namespace sw
