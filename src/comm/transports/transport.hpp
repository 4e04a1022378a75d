// What moves a communicator's data. Every communicator has a host transport. On CUDA it is the host
// channel, and a device transport moves the data beside it.
//
// The communicator checks arguments, numbers, orders, counts and traces calls, and poisons itself
// with whatever a transport throws.
#pragma once

#include <memory>
#include <optional>

#include "base/counters.hpp"
#include "base/settings.hpp"
#include "comm/calls/call.hpp"
#include "comm/health/health.hpp"
#include "comm/meeting/bootstrap.hpp"
#include "device/device.hpp"

namespace sw {

// These outlive the transport. Health has the roster, the timeout and the cancel word.
struct TransportContext {
  const Settings& settings;
  Health& health;
  Device& device;  // Its workers() run the CPU kernels, on every back end.
};

// A failure that a peer spreads reaches health.adopt() promptly, even while this rank makes no
// call. Destroying the transport leaves the job: it always returns, and fails only those peers that
// go on to a call which this rank never made. Nor does a rank's exit after its last call fail it.
class HostTransport {
 public:
  virtual ~HostTransport() = default;

  [[nodiscard]] virtual const char* name() const = 0;

  // Runs a call on host memory, and blocks. Calls come one at a time, in order, from any thread.
  // Each, even one that moves nothing, is a barrier that compares the ranks' signatures before any
  // peer's data reaches `recv`. When it returns or throws, no peer writes this rank's buffers any
  // more. If some rank's call is overruled, nothing moves, and all get the highest precedence.
  virtual std::optional<Precedence> run(const Call& call) = 0;
  // Runs messages, which are sorted by lane, each in its turn, and blocks. Each ends only once its
  // two signatures are known to match, and needs no rank but its peer, which is never this one.
  // Threads may do so at once, and during run().
  virtual void run_messages(std::span<const SignedMessage> messages, bool background) = 0;

  // The next three may come from any thread, also during run(), and don't wait for peers.

  // Tells peers that this rank refused a call or a message, so that those which made it fail at
  // once. Numbers then skip, which is harmless if all ranks refused.
  virtual void announce_refusal(const Signature& refusal) noexcept = 0;
  // Gives every peer this rank's first failure.
  virtual void spread(const Error& error) noexcept = 0;
  // Poisons if a rank is known to have died without leaving, though no run() waits for it.
  virtual void probe() noexcept = 0;

  // Memory that the transport moves with no extra copy, or an empty buffer if any memory is as
  // good. The caller counts it in the ledger.
  virtual Buffer allocate(std::size_t /*bytes*/) { return {}; }
  // All that this rank has sent to ranks of other machines.
  [[nodiscard]] virtual std::uint64_t bytes_between_machines() const { return 0; }
  [[nodiscard]] virtual Counters counters() const { return {}; }
};

// Each call and message that is enqueued here also runs on the host transport with no data, on a
// thread of the communicator. That finds mismatches, and ranks that never make the call. The device
// transport watches the rest (its own errors, work unfinished at the timeout, and host.probe()
// while work is overdue), and aborts its work once health.check() throws, so that streams always
// drain. Destroying it drains it, may wait a while for peers to do the same, and always returns.
class DeviceTransport {
 public:
  virtual ~DeviceTransport() = default;

  [[nodiscard]] virtual const char* name() const = 0;

  // Calls come one at a time, in order, and must run in that order whatever their streams. A
  // barrier must hold back `stream` until every rank's stream has reached it.
  virtual void enqueue(const Call& call, Stream& stream) = 0;
  // The messages proceed together, in order with the calls. `first` names them in errors. No peer
  // is this rank.
  virtual void enqueue(std::span<const Message> messages, const Signature& first,
                       Stream& stream) = 0;
  // How many of the enqueued messages have not ended.
  virtual std::uint64_t unfinished_messages() = 0;
  // Lets later calls run in these teams. Collective.
  virtual void connect(const Teams& teams, Bootstrap& bootstrap) = 0;
  // Runs such calls in `scratch`, which holds the largest, and blocks. Collective.
  virtual void warm_up(const Workload& workload, const Buffer& scratch) = 0;
  // Lets enqueued work end unless poisoned. Afterwards it takes none, and needs no host transport.
  virtual void drain() noexcept = 0;
  // After drain(): whether a call that can't be ended still uses the caller's communicator.
  [[nodiscard]] virtual bool keeps_borrowed() const = 0;

  // Device-tier memory that is counted in the ledger, and may outlive the transport.
  virtual Buffer allocate(std::size_t bytes) = 0;
  // A hash of the windows that this rank has open.
  virtual std::uint64_t open_windows() = 0;
  // Zeroes memory from allocate(), and makes it a window. Every rank must call it, with the same
  // size and the same open_windows().
  virtual void make_window(const Buffer& memory, std::uint64_t open) = 0;
  // Where the buffers lie in windows, in words that must be the same on all ranks, or nothing.
  virtual std::string places_in_windows(std::span<const Collective> group) = 0;
  // Memory for warm_up(), which is not counted.
  virtual Buffer allocate_scratch(std::size_t bytes) = 0;
  [[nodiscard]] virtual Counters counters() const { return {}; }
};

// These are collective. `bootstrap` must not be kept; a split child gets one like any other.
std::unique_ptr<HostTransport> make_shm_transport(const TransportContext& context,
                                                  Bootstrap& bootstrap);
// Over TCP or UCX.
std::unique_ptr<HostTransport> make_network_transport(const TransportContext& context,
                                                      Bootstrap& bootstrap);
// Defined with SHARDWIRE_WITH_CUDA. `host` lasts until drain(). `borrowed`: an ncclComm_t or null.
std::unique_ptr<DeviceTransport> make_nccl_transport(const TransportContext& context,
                                                     Bootstrap& bootstrap, HostTransport& host,
                                                     void* borrowed);

}  // namespace sw
