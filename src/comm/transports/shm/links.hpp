#pragma once

#include "comm/meeting/socket.hpp"
#include "comm/transports/net/wire.hpp"
#include "comm/transports/shm/arena.hpp"
#include "comm/transports/transport.hpp"

namespace sw::shm {

// Sends and receives between the ranks of one machine, in a job that has other machines too. They
// never wait, so that one loop can drive them beside the network's. The receiver reads what lies in
// the sender's heap where it is, and all else flows through a ring. No rank writes another's
// memory. One thread at a time may use this, but for allocate().
class Links {
 public:
  // Collective over the whole job.
  Links(const TransportContext& context, Bootstrap& bootstrap);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  [[nodiscard]] bool reach(int peer) const { return places_[peer] >= 0; }

  // As a wire's send() or receive(). A receive never ends if more was sent than it has room for.
  void start(net::Transfer& transfer, void* data, std::size_t bytes);
  [[nodiscard]] bool ended(const net::Transfer& transfer) const;
  // Whether the peer has left, failed or died.
  [[nodiscard]] bool gone(int peer) const;

  // Returns whether anything happened.
  bool progress();
  // Afterwards bell() becomes readable when there is progress to make that progress() has not seen.
  void arm();
  [[nodiscard]] int bell() const { return bell_.get(); }
  // Abandons every transfer. Peers take nothing more from this rank's buffers.
  void close() noexcept;

  // With no peer to read it, private memory is better: it gets huge pages more readily.
  Buffer allocate(std::size_t bytes) { return count_ > 1 ? heap_->allocate(bytes) : Buffer(); }

 private:
  struct Status;
  struct Ends;
  struct Link;

  [[nodiscard]] std::size_t control_bytes() const;
  [[nodiscard]] Status& status(int place) const;
  [[nodiscard]] Ends& ends(int sender, int receiver, net::Phase phase) const;
  [[nodiscard]] std::size_t index_of(const net::Transfer& transfer) const;
  bool write(Link& link);
  bool read(Link& link);
  void publish(std::atomic<std::uint64_t>& word, const Link& link) const;

  Workers& workers_;
  std::vector<int> places_;  // Of each rank of the job among this machine's, or -1.
  int place_ = 0;
  int count_ = 0;
  std::shared_ptr<const Arena> arena_;
  std::shared_ptr<Heap> heap_;
  Mapping control_;
  std::vector<PeerView> views_;
  net::Socket bell_;                          // A futex can't be polled beside the network.
  std::vector<std::unique_ptr<Link>> links_;  // By peer, phase and direction; made at first use.
  std::vector<Link*> busy_;
};

}  // namespace sw::shm
