#pragma once

#include "comm/calls/lanes.hpp"
#include "comm/transports/shm/peer_memory.hpp"

namespace sw::shm {

// Sends and receives. Each sender and receiver have a pipe, at whose ends they post their
// signatures. The receiver reads a message in the sender's heap where it lies. Any other flows
// through a ring, so its send ends as soon as the signatures match and the ring has the last of it.
class Pipes {
 public:
  Pipes(const ControlBlock& control, Waiter& waiter, PeerMemory& memory, const Roster& roster);

  // As HostTransport::run_messages.
  void run(std::span<const SignedMessage> messages, bool background);
  void announce_refusal(const Signature& refusal) const;
  void wake_threads() const { control_.status(rank_).messages.ring(); }

 private:
  // This rank's own state of one pipe. Only the thread that has the lane's turn uses it.
  struct Pipe {
    PipeEnd& mine;
    PipeEnd& theirs;
    PeerView view;
    SharedRegion ring{};
    std::uint64_t turn = 0;      // The number of messages that this end has posted.
    std::uint64_t position = 0;  // Bytes of all messages that this end has sent or received.
    std::uint64_t received = 0;  // What the sender last saw of the receiver's position.
  };
  class End;

  Pipe& pipe_of(const Message& message);

  const ControlBlock& control_;
  Waiter& waiter_;
  PeerMemory& memory_;
  int rank_;
  std::size_t ring_bytes_;
  std::vector<std::unique_ptr<Pipe>> pipes_;  // By lane, made at their first use.
};

}  // namespace sw::shm
