#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/health/wakeup.hpp"
#include "comm/transports/ucx/library.hpp"

namespace sw::ucx {

// Messages from one rank in one phase arrive in the order in which they were sent.
enum class Phase : std::uint8_t { bruck, spread, collect, send_signature, recv_signature, message };

// A send of this size or more ends only once its receiver has asked for it, so that a fast sender
// can't fill a slow one's memory.
inline constexpr std::size_t kPacedBytes = std::size_t{32} << 10;

// A ticket stands for every transfer that was started before it was taken.
using Ticket = std::uint64_t;

class Transfers;

// Tagged messages to and from the other ranks. A peer is connected when it is first sent to.
class Worker {
 public:
  // `interface` carries TCP. RDMA devices are used beside it.
  Worker(int rank, const std::string& interface);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { close(); }

  [[nodiscard]] std::string address() const;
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

  [[nodiscard]] int connections() const { return connections_; }

 private:
  friend class Transfers;

  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };
  struct Request {
    ucs_status_ptr_t request;  // Or an error.
    int peer;
    bool receiving;
  };

  ucp_ep_h endpoint_of(Peer& peer);
  [[nodiscard]] ucs_status_t status_of(const Request& transfer) const;
  void wait_for_transfers(double seconds);
  void progress_between_calls();

  const Library& api_ = library();
  int rank_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_;
  int events_ = -1;  // The worker's own descriptor.
  std::vector<Peer> peers_;
  std::list<std::deque<Request>> queues_;  // Of the Transfers, and what they left unfinished.
  std::list<net::Wakeup> sleepers_;
  std::list<net::Wakeup> spare_wakeups_;
  std::atomic<int> connections_{0};

  std::mutex mutex_;
  net::Wakeup closing_;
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
    const char* reason;
  };
  // A broken connection that an unfinished transfer needs.
  [[nodiscard]] std::optional<Break> find_break() const;

 private:
  Worker& worker_;
  std::list<std::deque<Worker::Request>>::iterator pending_;
  Ticket retired_ = 0;
};

}  // namespace sw::ucx
