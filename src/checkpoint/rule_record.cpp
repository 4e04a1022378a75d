#include "checkpoint/rule_record.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "checkpoint/json.hpp"

namespace sw::checkpoint {

void RuleRecord::add_state(const std::string& state, const ElementType& element) {
  states.push_back({state, element, cat("state", states.size())});
}

const StateRecord* RuleRecord::find(std::string_view state) const {
  const auto found = std::find_if(states.begin(), states.end(),
                                  [&](const StateRecord& record) { return record.name == state; });
  return found == states.end() ? nullptr : &*found;
}

bool RuleRecord::matches(const RuleRecord& other) const {
  const auto same = [](const StateRecord& a, const StateRecord& b) {
    return a.name == b.name && a.element == b.element;
  };
  return name == other.name && built_in == other.built_in &&
         std::is_permutation(states.begin(), states.end(), other.states.begin(), other.states.end(),
                             same);
}

std::string RuleRecord::describe() const {
  const auto write = [](const StateRecord& state) {
    return cat(state.element.name, " ", quote(state.name));
  };
  return cat(built_in ? "the built-in " : "the rule ", quote(name), " (",
             states.empty() ? "no state" : joined(states, ", ", write), ")");
}

RuleRecord built_in_rule(Algorithm algorithm) {
  constexpr std::array kNames{"adamw", "adam", "sgd", "sgd_momentum"};  // As in Algorithm.
  RuleRecord rule{kNames.at(static_cast<std::size_t>(algorithm)), true};
  for (std::size_t i = 0; i < moments_of(algorithm); ++i) {
    rule.add_state(kMoments.at(i), element_type(DType::float32));
  }
  return rule;
}

std::vector<RuleRecord> rule_records(const Model& model, Algorithm algorithm) {
  std::vector<RuleRecord> records{built_in_rule(algorithm)};
  for (const RuleSpec& rule : std::span(model.rules()).subspan(1)) {
    records.push_back({rule.name});
    for (const auto& [name, type] : rule.states) records.back().add_state(name, element_type(type));
  }
  return records;
}

}  // namespace sw::checkpoint
