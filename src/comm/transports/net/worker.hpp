#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/health/wakeup.hpp"
#include "comm/transports/net/wire.hpp"

namespace sw::net {

// A ticket stands for every transfer that was started before it was taken.
using Ticket = std::uint64_t;

class Transfers;

// Shares a wire among threads, and keeps it going between calls.
class Worker {
 public:
  explicit Worker(std::unique_ptr<Wire> wire) : wire_(std::move(wire)) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { close(); }

  [[nodiscard]] const char* name() const { return wire_->name(); }
  [[nodiscard]] int connections() const { return wire_->connections(); }
  [[nodiscard]] std::string address() const { return wire_->address(); }
  void start(std::vector<std::string> addresses);

  // The lock must be held around all of the following.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // Returns whether anything happened.
  bool progress();
  // Gives up the lock, and sleeps until there may be progress to make or another thread has made
  // some, or for kPollInterval. The worker may have been closed when it returns.
  void sleep(std::unique_lock<std::mutex>& lock);
  void wake_sleepers() const;

  // Waits for `seconds` at most until peers have all that was sent to them.
  void flush(double seconds);
  // Abandons every transfer. Afterwards nothing touches their memory.
  void close() noexcept;

 private:
  friend class Transfers;

  void progress_between_calls() noexcept;
  bool progress_if_idle();

  std::unique_ptr<Wire> wire_;
  bool closed_ = false;
  std::exception_ptr failure_;              // What the wire threw between calls.
  std::list<std::deque<Transfer>> queues_;  // Of the Transfers, and what they left unfinished.
  std::list<Wakeup> sleepers_;
  std::list<Wakeup> spare_wakeups_ = std::list<Wakeup>(1);

  std::mutex mutex_;
  Wakeup closing_;
  std::thread progress_thread_;
};

// The transfers of one call or message. Its memory must stay until they have ended, or the worker
// is closed. The worker's lock must be held around every use.
class Transfers {
 public:
  explicit Transfers(Worker& worker)
      : worker_(worker), pending_(worker.queues_.emplace(worker.queues_.end())) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers() {
    if (pending_->empty()) worker_.queues_.erase(pending_);
  }

  // These start a transfer, unless it is empty.
  void send(int peer, Phase phase, const void* data, std::size_t bytes);
  void receive(int peer, Phase phase, void* data, std::size_t bytes);
  [[nodiscard]] Ticket ticket() const { return retired_ + pending_->size(); }
  // The latest ticket whose transfers have all succeeded.
  Ticket finished();

  struct Break {
    int peer;
    std::string reason;
  };
  // A broken connection that an unfinished transfer needs.
  [[nodiscard]] std::optional<Break> find_break() const;

 private:
  Worker& worker_;
  std::list<std::deque<Transfer>>::iterator pending_;
  Ticket retired_ = 0;
};

}  // namespace sw::net
