#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/transports/nccl/in_flight_calls.hpp"
#include "comm/transports/nccl/sessions.hpp"
#include "comm/transports/transport.hpp"

namespace sw::nccl {

// Turns whatever keeps a collective from ending into poison, and poison into an abort.
//
// It has two threads because a CUDA call can block for as long as another thread is in cudaFree,
// which waits for the very collective that hangs. So one thread asks CUDA what has ended, and the
// one that decides and aborts never does.
class Watchdog {
 public:
  Watchdog(Health& health, HostTransport& host, cuda::Gpu& gpu, Sessions& sessions,
           InFlightCalls& in_flight);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  // Lets work end, or aborts it if the communicator is poisoned.
  ~Watchdog();

 private:
  bool sleep_unless_stopping();
  void observe();
  void decide();
  void end_work();
  void inspect();
  void stop();

  Health& health_;
  HostTransport& host_;
  cuda::Gpu& gpu_;
  Sessions& sessions_;
  InFlightCalls& in_flight_;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread observer_;
  std::thread decider_;
};

}  // namespace sw::nccl
