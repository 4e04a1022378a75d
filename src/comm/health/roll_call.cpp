#include "comm/health/roll_call.hpp"

#include <algorithm>

namespace sw::net {

bool RollCall::over() const {
  const auto given = [](const std::optional<Answer>& answer) { return answer.has_value(); };
  return deadline_.expired() || std::ranges::all_of(answers_, given);
}

// Ranks end a call at different times. One that is still in the call before is probably waiting for
// the same rank as the others, so it is named only if nobody else is missing.
Error RollCall::verdict(const Health& health) const {
  std::vector<int> absent;
  std::vector<int> behind;
  for (int rank = 0; rank < std::ssize(answers_); ++rank) {
    const Answer answer = answers_[rank].value_or(Answer{});
    if (answer.entered >= call_.number) continue;
    (answer.ended < answer.entered ? behind : absent).push_back(rank);
  }
  if (!absent.empty()) return health.timeout_error(absent, call_);
  const std::string where =
      behind.empty() ? "though every rank is in it"
                     : cat("with ", health.roster().describe(behind), " still in the call before");
  return {SW_ERROR_TIMEOUT,
          cat("call ", call_.number, ", ", describe(call_), ", moved no data for ",
              health.limits().timeout, " s ", where, "; check ",
              "SHARDWIRE_INTERFACE, and that no firewall stands between the machines")};
}

}  // namespace sw::net
