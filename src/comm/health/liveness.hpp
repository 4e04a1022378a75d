// News of a running job that must travel whether or not a rank is in a call.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "comm/health/health.hpp"
#include "comm/health/neighbour.hpp"
#include "comm/health/roll_call.hpp"
#include "comm/health/wakeup.hpp"
#include "comm/meeting/listener.hpp"

namespace sw::net {

// A thread on each rank that sleeps on its link to rank 0, where the news is passed on. Failures go
// to Health. A departure fails nothing by itself, because the rank may have made its last call.
// Every function may be called from any thread.
class Liveness {
 public:
  struct Departure {
    int rank;
    Link::State state;  // `open` for a rank that left of its own accord.
    Deadline since{0};
  };
  struct Refusal {
    int rank;
    Signature signature;
  };

  // `links` come from StarBootstrap::take_links(). `listener`, if any, is served until the first
  // rank departs.
  Liveness(Health& health, std::vector<Link> links, std::shared_ptr<Listener> listener,
           std::optional<Neighbour> neighbour);
  Liveness(const Liveness&) = delete;
  Liveness& operator=(const Liveness&) = delete;
  // Tells the others that this rank has left.
  ~Liveness();

  // If a peer fails after finishing the call that this rank is still in, the call can succeed here
  // too. Such a failure is held back until end_call().
  void enter_call(std::uint64_t number);
  void end_call();
  [[nodiscard]] std::optional<Error> held_failure() const;

  // The first rank that died, as opposed to leaving the job.
  [[nodiscard]] std::optional<Departure> death() const;
  // A rank that left without making call `number`.
  [[nodiscard]] std::optional<int> left_before(std::uint64_t number) const;
  [[nodiscard]] std::optional<Refusal> refusal_of(const Signature& made) const;
  // How `rank` went, if that is known here. Rank 0 passes on
  // only some departures, so inquire() asks it for this one.
  [[nodiscard]] std::optional<Departure> departure_of(int rank) const;
  void inquire(int rank);

  void announce_refusal(const Signature& refusal);
  // Poisons the other ranks.
  void spread(const Error& error);
  // These two poison every rank, this one included, once rank 0 has dealt with them. They return
  // false if it is gone.
  bool complain(const Error& error);
  // Makes rank 0 ask where each rank is, to name those that are not in `call`.
  bool report_overdue(const Signature& call);

 private:
  struct Leaver {
    int rank;
    std::uint64_t last_call;
  };

  void watch() noexcept;
  void look_at_neighbour();
  void read_link(int rank);
  bool report(const Frame& frame);
  void handle(int from, const Frame& frame);
  void handle_failure(int from, const Frame& frame);
  void handle_departure(int from, const Frame& frame);
  void handle_refusal(const Frame& frame);
  [[nodiscard]] std::optional<Refusal> find_refusal(const Signature& made) const;
  void answer_inquiry(int from, int rank);
  void start_roll_call(const Signature& call);
  void end_roll_call();
  void pass_on(const Frame& frame, int excepted = 0);

  Health& health_;
  const int rank_;
  Wakeup wakeup_;
  std::optional<Neighbour> neighbour_;  // Only the thread uses it.

  mutable std::mutex mutex_;
  std::vector<Link> links_;  // By rank.
  std::shared_ptr<Listener> listener_;
  std::uint64_t entered_ = 0;
  std::uint64_t ended_ = 0;
  std::optional<Error> held_failure_;
  std::optional<Departure> death_;
  std::optional<Leaver> leaver_;  // Of the ranks that left, the one with the fewest calls.
  std::deque<Refusal> refusals_;
  std::map<int, Departure> departures_;
  std::map<int, std::uint64_t> goodbyes_;  // The last call of each linked rank that left.
  std::optional<RollCall> roll_call_;
  bool failed_ = false;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace sw::net
