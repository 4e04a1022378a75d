// What a checkpoint knows of an update rule: its name, and the names and types of its state.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/element.hpp"
#include "optimizer/rule.hpp"
#include "shard/model.hpp"

namespace sw::checkpoint {

struct StateRecord {
  std::string name;
  ElementType element;
  // What its entries' keys start with. It is never a user's text, so no two keys collide.
  std::string prefix;
};

struct RuleRecord {
  std::string name;
  bool built_in = false;
  std::vector<StateRecord> states{};

  void add_state(const std::string& state, const ElementType& element);
  // Null if there is none.
  [[nodiscard]] const StateRecord* find(std::string_view state) const;
  // Whether one's state loads into the other. The order of the states does not matter.
  [[nodiscard]] bool matches(const RuleRecord& other) const;
  // the rule "lion" (F32 "momentum")
  [[nodiscard]] std::string describe() const;
};

// Not for Algorithm::none, which has no state to save.
RuleRecord built_in_rule(Algorithm algorithm);
// In the order of Model::rules().
std::vector<RuleRecord> rule_records(const Model& model, Algorithm algorithm);

}  // namespace sw::checkpoint
