#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/dtype.hpp"
#include "shard/range.hpp"

namespace sw {

// Units, tensors and parts are numbered from zero as they are added.
using Id = std::size_t;

inline constexpr int kFrozen = -1;
inline constexpr std::size_t kMaxGroups = std::size_t{1} << 20;
inline constexpr std::size_t kMaxStatesOfRule = 64;

// The rule of the config's algorithm, and of frozen tensors. The caller's rules come after it.
inline constexpr Id kBuiltIn = 0;

// The names of a tensor's values that belong to no rule, in checkpoints too.
inline constexpr const char* kWeights = "weights";
inline constexpr const char* kGradient = "gradient";
inline constexpr const char* kMaster = "master";

// What a rule keeps for each element.
struct StateSpec {
  std::string name;
  DType type = DType::float32;
};

struct RuleSpec {
  std::string name;
  bool whole = false;
  std::vector<StateSpec> states;
};

struct TensorSpec {
  std::string name;
  std::vector<std::string> aliases;
  std::vector<std::int64_t> shape;
  DType type = DType::float32;
  int group = kFrozen;
  Id unit = 0;
  Id part = 0;
  Range place;  // In its part.
  Id rule = kBuiltIn;
  bool replicated = false;  // Every tensor-parallel slice has all of it.

  [[nodiscard]] bool trained() const { return group != kFrozen; }
  [[nodiscard]] std::size_t count() const { return place.size(); }
};

// A part is one partitioned buffer: a unit's tensors of one type and rule, all trained or all
// frozen.
struct PartSpec {
  Id unit = 0;
  DType type = DType::float32;
  bool trained = false;
  std::vector<Id> tensors;
  std::size_t count = 0;
  Id rule = kBuiltIn;
};

struct UnitSpec {
  std::string name;
  bool outer = false;
  std::vector<Id> parts;
};

// What there is to shard, for any number of ranks.
class Model {
 public:
  // A negative alignment means the default.
  explicit Model(std::int64_t alignment);

  Id add_unit(const std::string& name, bool outer);
  Id add_tensor(Id unit, const std::string& name, DType type, std::span<const std::int64_t> shape,
                int group);
  void add_alias(Id tensor, const std::string& name);
  void mark_replicated(Id tensor);
  Id add_rule(const std::string& name, bool whole, std::span<const int> groups);
  void add_state(Id rule, const StateSpec& state);

  // In elements, of tensors in their part and of shards.
  [[nodiscard]] std::size_t alignment() const { return alignment_; }
  [[nodiscard]] const std::vector<UnitSpec>& units() const { return units_; }
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<PartSpec>& parts() const { return parts_; }
  // The first stands for kBuiltIn, and says nothing about it.
  [[nodiscard]] const std::vector<RuleSpec>& rules() const { return rules_; }
  [[nodiscard]] Id rule_of(int group) const;

  // These refuse a number that the model does not have.
  void check_unit(Id id) const;
  void check_tensor(Id id) const;
  void check_callers_rule(Id id) const;
  [[nodiscard]] const TensorSpec& tensor(Id id) const {
    check_tensor(id);
    return tensors_[id];
  }

  // A line for each unit, rule and tensor, for comparing models across ranks.
  [[nodiscard]] std::string describe() const;
  // The units' names, shortened if there are many, for a call's label.
  [[nodiscard]] std::string name_units(std::span<const Id> units) const;

 private:
  void check_new_name(const std::string& name) const;
  Id find_or_add_part(Id unit, DType type, bool trained, Id rule);

  std::size_t alignment_;
  std::size_t elements_ = 0;
  std::vector<UnitSpec> units_;
  std::vector<TensorSpec> tensors_;
  std::vector<PartSpec> parts_;
  std::vector<RuleSpec> rules_{1};
  // Of the groups that have a rule or a tensor.
  std::unordered_map<int, Id> rules_of_groups_;
  std::unordered_set<std::string> names_;
  std::unordered_set<std::string> unit_names_;
};

}  // namespace sw
