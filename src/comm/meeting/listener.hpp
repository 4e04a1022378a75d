// Rank 0's listening port, and how another rank connects to it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/handshake.hpp"
#include "comm/meeting/link.hpp"

namespace sw::net {

// Admits each rank once. It never blocks, and strangers cost it bounded time and memory.
class Listener {
 public:
  struct AdmittedRank {
    int rank;
    Link link;
  };

  // Port 0 in `address` stands for any free port.
  Listener(const Address& address, Introduction leader, std::function<Key(int)> key_of);

  [[nodiscard]] Address address() const { return Address::of(socket_->get()); }
  void add_interests(std::vector<pollfd>& interests) const;
  [[nodiscard]] bool has_pending() const { return !pending_.empty(); }
  // Deals with whatever has arrived, and returns the ranks that it admitted.
  std::vector<AdmittedRank> serve();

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
  void answer(PendingConnection& connection, const Frame& frame,
              std::vector<AdmittedRank>& admitted);
  void admit(const Introduction& joiner);

  Introduction leader_;
  std::function<Key(int)> key_of_;
  std::shared_ptr<Socket> socket_;
  bool listening_ = true;
  std::deque<PendingConnection> pending_;
  std::vector<std::string> members_;
  int missing_;
  std::string last_refusal_;
};

struct Admission {
  Link link;
  std::string leader;  // Rank 0's `who`.
};

struct ConnectOptions {
  std::vector<Address> addresses;
  WaitLimits limits;
  bool known_to_listen = false;  // Rank 0 has been listening, so a refusal means it is gone.
  const char* advice = "";
};

// Connects again and again until rank 0 admits or refuses this rank, or the timeout ends.
Admission connect_to_leader(const ConnectOptions& options, const Introduction& self,
                            const Key& key);

}  // namespace sw::net
