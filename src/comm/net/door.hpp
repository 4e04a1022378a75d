// Rank 0's listening port, and what a rank does to get through it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "comm/bootstrap.hpp"
#include "comm/net/handshake.hpp"
#include "comm/net/link.hpp"

namespace sw::net {

// Admits each rank once. It never blocks, and strangers cost it bounded time and memory.
class Door {
 public:
  struct Guest {
    int rank;
    Link link;
  };

  // Port 0 takes any free one.
  Door(const Address& address, Introduction host, std::function<Key(int)> key_of);

  [[nodiscard]] Address address() const { return Address::of(listener_->get()); }
  void add_interests(std::vector<pollfd>& interests) const;
  [[nodiscard]] bool has_visitors() const { return !visitors_.empty(); }
  // Deals with whatever has arrived, and returns the ranks that it admitted.
  std::vector<Guest> serve();

  // "pid 4117 on node-b" for each rank, or nothing for one that has not joined.
  [[nodiscard]] const std::vector<std::string>& members() const { return members_; }
  [[nodiscard]] bool complete() const { return missing_ == 0; }
  [[nodiscard]] const std::string& last_refusal() const { return last_refusal_; }

 private:
  struct Visitor {
    Link link;
    Challenger challenger{};
    Deadline deadline;
  };

  void accept_visitors();
  void answer(Visitor& visitor, const Frame& frame, std::vector<Guest>& admitted);
  void admit(const Introduction& guest);

  Introduction host_;
  std::function<Key(int)> key_of_;
  std::shared_ptr<Socket> listener_;
  bool listening_ = true;
  std::deque<Visitor> visitors_;
  std::vector<std::string> members_;
  int missing_;
  std::string last_refusal_;
};

struct Admission {
  Link link;
  std::string host;  // Rank 0's `who`.
};

struct Approach {
  std::vector<Address> addresses;
  Patience patience;
  bool door_is_open = false;  // If so, a port that refuses means that rank 0 is gone.
  const char* advice = "";
};

// Knocks until rank 0 admits or refuses this rank, or patience ends.
Admission enter(const Approach& approach, const Introduction& self, const Key& key);

}  // namespace sw::net
