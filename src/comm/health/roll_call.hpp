// Rank 0's count of where each rank is, taken when a call is overdue.
#pragma once

#include <optional>
#include <vector>

#include "comm/health/health.hpp"

namespace sw::net {

// How long rank 0 waits for answers.
inline constexpr double kRollCallSeconds = 1;

class RollCall {
 public:
  // The numbers of the last calls that a rank entered and ended.
  struct Answer {
    std::uint64_t entered;
    std::uint64_t ended;
  };

  RollCall(const Signature& call, int size) : call_(call), answers_(size) {}

  void record(int rank, Answer answer) { answers_[rank] = answer; }

  [[nodiscard]] bool over() const;
  // Names the ranks that hold the call up.
  [[nodiscard]] Error verdict(const Health& health) const;

 private:
  Signature call_;
  Deadline deadline_{kRollCallSeconds};
  std::vector<std::optional<Answer>> answers_;
};

}  // namespace sw::net
