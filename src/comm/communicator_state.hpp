#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "base/settings.hpp"
#include "base/trace.hpp"
#include "comm/calls/channel.hpp"
#include "comm/calls/traffic.hpp"
#include "comm/communicator.hpp"
#include "device/host/host_stream.hpp"

namespace sw {

// What a rank brings to a communicator. A split child starts from its parent's.
struct Membership {
  int rank = 0;
  int size = 1;
  WaitLimits limits;
  Settings settings;
  DeviceOptions device;
  bool placed = false;  // Whether `device` has its local rank and its share already.
  void* borrowed_nccl = nullptr;
  Origin origin{};
};

struct Communicator::State {
  explicit State(Membership joining) : membership(std::move(joining)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { disconnect(); }

  // Collective.
  void connect(Bootstrap& bootstrap);
  void disconnect() noexcept;

  // Signs a call, with `precedence` if its label has none. Needs submit_mutex.
  [[nodiscard]] Signature sign_call(std::span<const Collective> group, const Label& label) const;
  // Numbers and counts a call, and returns its ticket. Needs submit_mutex.
  std::uint64_t admit(Signature& signature, std::span<const Collective> group, bool control);
  // Gives a signature the next number of the message's lane. Needs submit_mutex.
  void number(Signature& signature, const Message& message);
  // Signs, numbers and counts messages. Needs submit_mutex.
  std::vector<SignedMessage> admit(std::span<const Message> messages);
  // Runs a call on host memory, on this thread. A `control` call is one of the host channel.
  // It returns the precedence that has overruled it, if one has.
  std::optional<Precedence> run_now(std::span<const Collective> group, const Label& label,
                                    bool control);

  // On CUDA. A wait needs the checks of these alone: a later message may be far from its peer's.
  std::uint64_t ended_messages();

  void check_failure();
  // As check_failure(), and also throws once the communicator is closed.
  void check();

  Membership membership;
  std::shared_ptr<Device> device;
  std::shared_ptr<Channel> channel;
  const char* transport_name = nullptr;
  bool keeps_borrowed = false;

  // On CUDA only.
  std::unique_ptr<DeviceTransport> device_transport;
  std::unique_ptr<HostStream> checker;  // Compares the signatures of the device's calls.

  std::mutex submit_mutex;              // Guards changes to what follows, and device_transport.
  std::atomic<std::uint64_t> calls{0};  // Refused calls count too.
  std::atomic<std::uint64_t> tickets{0};
  struct Lane {
    std::uint64_t messages = 0;  // Refused ones count too.
    std::uint64_t tickets = 0;
  };
  std::vector<Lane> lanes = std::vector<Lane>(2 * static_cast<std::size_t>(membership.size));
  std::atomic<std::uint64_t> message_tickets{0};  // Of all lanes.
  std::atomic<bool> closed{false};
  TrafficCounters traffic;
  Precedence precedence;
  std::map<std::uint32_t, Server> servers;  // By model.
};

}  // namespace sw
