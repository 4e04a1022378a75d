// A socket at which a job's ranks are admitted: rank 0's, or a rank's own for data over TCP.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/handshake.hpp"
#include "comm/meeting/link.hpp"

namespace sw::net {

// Admits each rank once. It never blocks, and strangers cost it bounded time and memory.
class Listener {
 public:
  // Port 0 in `address` stands for any free port. If another rank 0 has the Unix socket, it is told
  // of this one, within `limits`, before the constructor throws.
  Listener(const Address& address, Introduction leader, std::function<Key(int)> key_of,
           const WaitLimits& limits = {});

  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] std::string place() const { return place_of(address_, leader_.job); }
  void add_interests(std::vector<pollfd>& interests) const;
  [[nodiscard]] bool has_pending() const { return !pending_.empty(); }
  // Deals with whatever has arrived, and keeps each member's link at its rank in `links`. Once a
  // port's ranks are complete it only refuses, and needs no `links`.
  void serve(std::span<Link> links = {});
  // Closes a Unix socket; a port stays open. This must precede rank 0's answer to the members,
  // because they may go straight on to the job's next communicator, under the same name.
  void release_name();
  // Whether serve() has thrown for want of descriptors.
  [[nodiscard]] bool exhausted() const { return exhausted_; }
  // Says so to the ranks that have not joined, as they come, for `seconds` at most.
  void turn_away(double seconds);

  // "pid 4117 on node-b" for each rank, or nothing for one that has not joined.
  [[nodiscard]] const std::vector<std::string>& members() const { return members_; }
  [[nodiscard]] bool complete() const { return missing_ == 0; }
  [[nodiscard]] const std::string& last_refusal() const { return last_refusal_; }

 private:
  struct PendingConnection {
    Link link;
    Challenger challenger{};
    Deadline deadline;
  };

  void accept_connections();
  void answer(Link& link, const Challenger& challenger, const Frame& frame, std::span<Link> links);
  bool belongs_here(const Introduction& joiner, Link& link, std::span<Link> links);
  void admit(const Introduction& joiner);
  void note_refusal(int rank, const std::string& who, std::string_view reason);

  Introduction leader_;
  std::function<Key(int)> key_of_;
  double silence_;
  Address address_;
  std::shared_ptr<Socket> socket_;
  bool listening_ = true;
  bool exhausted_ = false;
  std::deque<PendingConnection> pending_;
  std::vector<std::string> members_;
  std::vector<bool> siblings_;  // Whether each member has rank 0's parent.
  bool contested_ = false;      // Two jobs are known to share the name.
  int missing_;
  std::string last_refusal_;
};

}  // namespace sw::net
