#include "shard/model.hpp"

#include <bit>

#include "base/error.hpp"
#include "base/hash.hpp"

namespace sw {
namespace {

constexpr std::size_t kDefaultAlignment = 64;
constexpr std::size_t kMaxAlignment = 4096;
constexpr std::size_t kMaxUnits = std::size_t{1} << 20;
constexpr std::size_t kMaxTensors = std::size_t{1} << 22;
constexpr std::size_t kMaxElements = std::size_t{1} << 48;
constexpr std::size_t kMaxDimensions = 16;
constexpr std::size_t kMaxNameBytes = 4096;
constexpr std::size_t kMaxRules = 64;

bool is_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    char32_t code = lead & (0x7FU >> length);
    for (int i = 1; i < length; ++i, ++at) {
      if (at == text.size() || (text[at] & 0xC0) != 0x80) return false;
      code = code << 6 | (text[at] & 0x3F);
    }
    const char32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
    if (code < least || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return false;
  }
  return true;
}

void check_text(const std::string& name) {
  require(name.size() <= kMaxNameBytes, "a name has more than the limit of ", kMaxNameBytes,
          " bytes");
  require(is_utf8(name), "a name is not valid UTF-8");
}

std::size_t count_elements(const std::string& name, std::span<const std::int64_t> shape) {
  require(shape.size() <= kMaxDimensions, "tensor \"", name, "\" has ", shape.size(),
          " dimensions, above the limit of ", kMaxDimensions);
  std::size_t count = 1;
  for (const std::int64_t extent : shape) {
    require(extent >= 0, "tensor \"", name, "\" has a negative dimension: ", extent);
    require(!__builtin_mul_overflow(count, extent, &count) && count <= kMaxElements, "tensor \"",
            name, "\" has more than the limit of 2^48 elements");
  }
  return count;
}

}  // namespace

Model::Model(std::int64_t alignment)
    : alignment_(alignment < 0 ? kDefaultAlignment : static_cast<std::size_t>(alignment)) {
  require(std::has_single_bit(alignment_) && alignment_ <= kMaxAlignment, "alignment is ",
          alignment, ", but must be a power of two up to ", kMaxAlignment);
}

Id Model::add_unit(const std::string& name, bool outer) {
  check_text(name);
  require(units_.size() < kMaxUnits, "a model has at most ", kMaxUnits, " units");
  // Ranks compare calls by their units' names, so two alike would let different gathers pair up.
  std::string distinct = name;
  while (!unit_names_.insert(distinct).second) distinct += cat(" #", units_.size());
  units_.push_back({std::move(distinct), outer, {}});
  return units_.size() - 1;
}

Id Model::add_tensor(Id unit_id, const std::string& name, DType type,
                     std::span<const std::int64_t> shape, int group) {
  check_unit(unit_id);
  check_new_name(name);
  require(group >= kFrozen && group < static_cast<int>(kMaxGroups), "tensor \"", name,
          "\" has group ", group, ", but a group is SW_FROZEN or from 0 to ", kMaxGroups - 1);
  require(group == kFrozen || is_trainable(type), "tensor \"", name, "\" is ", name_of(type),
          ", but only float32, float16 and bfloat16 can be trained");
  const std::size_t count = count_elements(name, shape);
  require(elements_ + count <= kMaxElements, "with tensor \"", name,
          "\" the model has more than the limit of 2^48 elements");

  const Id rule = rules_of_groups_.try_emplace(group, kBuiltIn).first->second;
  const Id part_id = find_or_add_part(unit_id, type, group != kFrozen, rule);
  PartSpec& part = parts_[part_id];
  const std::size_t offset = round_up(part.count, alignment_);
  part.count = offset + count;
  part.tensors.push_back(tensors_.size());
  tensors_.push_back({name,
                      {},
                      {shape.begin(), shape.end()},
                      type,
                      group,
                      unit_id,
                      part_id,
                      {offset, part.count},
                      rule});
  names_.insert(name);
  elements_ += count;
  return tensors_.size() - 1;
}

void Model::add_alias(Id tensor_id, const std::string& name) {
  check_tensor(tensor_id);
  check_new_name(name);
  tensors_[tensor_id].aliases.push_back(name);
  names_.insert(name);
}

void Model::mark_replicated(Id tensor_id) {
  check_tensor(tensor_id);
  tensors_[tensor_id].replicated = true;
}

Id Model::add_rule(const std::string& name, bool whole, std::span<const int> groups) {
  check_text(name);
  require(!name.empty(), "a rule's name is empty");
  require(rules_.size() <= kMaxRules, "a model has at most ", kMaxRules, " rules");
  for (const int group : groups) {
    require(group >= 0 && group < static_cast<int>(kMaxGroups), "rule \"", name, "\" has group ",
            group, ", but a group is from 0 to ", kMaxGroups - 1);
    require(!rules_of_groups_.contains(group), "rule \"", name, "\" can't have group ", group,
            ", which already has a rule or a tensor");
  }
  for (const int group : groups) rules_of_groups_[group] = rules_.size();
  rules_.push_back({name, whole, {}});
  return rules_.size() - 1;
}

void Model::add_state(Id rule, const StateSpec& state) {
  check_callers_rule(rule);
  const std::string& name = state.name;
  check_text(name);
  require(!name.empty() && name != kWeights && name != kGradient && name != kMaster,
          "a rule's state can't be named \"", name, "\"");
  std::vector<StateSpec>& states = rules_[rule].states;
  require(std::ranges::count(states, name, &StateSpec::name) == 0, "rule \"", rules_[rule].name,
          "\" already has a state named \"", name, "\"");
  require(states.size() < kMaxStatesOfRule, "a rule has at most ", kMaxStatesOfRule, " states");
  states.push_back(state);
}

Id Model::rule_of(int group) const {
  const auto found = rules_of_groups_.find(group);
  return found == rules_of_groups_.end() ? kBuiltIn : found->second;
}

void Model::check_callers_rule(Id id) const {
  require(id != kBuiltIn && id < rules_.size(), "there is no rule ", id,
          ": give a number from sw_model_add_rule");
}

void Model::check_unit(Id id) const {
  require(id < units_.size(), "there is no unit ", id, ": the model has ", units_.size());
}

void Model::check_tensor(Id id) const {
  require(id < tensors_.size(), "there is no tensor ", id, ": the model has ", tensors_.size());
}

std::string Model::describe() const {
  std::string text = cat("alignment ", alignment_, "\n");
  for (const UnitSpec& spec : units_) {
    text += cat(spec.outer ? "outer " : "", "unit \"", spec.name, "\"\n");
  }
  for (const RuleSpec& spec : std::span(rules_).subspan(1)) {
    text += cat("rule \"", spec.name, spec.whole ? "\" on whole tensors" : "\" on elements");
    for (const auto& [name, type] : spec.states) text += cat(", ", name_of(type), " ", name);
    text += '\n';
  }
  for (const TensorSpec& spec : tensors_) {
    text += cat(spec.replicated ? "replicated " : "", "tensor \"", spec.name, "\" (");
    for (const std::int64_t extent : spec.shape) text += cat(extent, " x ");
    text += cat(name_of(spec.type), ", unit ", spec.unit, ", ",
                spec.trained() ? cat("group ", spec.group) : "frozen",
                spec.rule == kBuiltIn ? "" : cat(", rule ", spec.rule), ")");
    for (const std::string& alias : spec.aliases) text += cat(" tied to \"", alias, "\"");
    text += '\n';
  }
  return text;
}

std::string Model::name_units(std::span<const Id> ids) const {
  constexpr std::size_t kNamed = 3;
  std::string text;
  for (std::size_t i = 0; i < std::min(ids.size(), kNamed); ++i) {
    text += cat(i == 0 ? "" : ", ", units_[ids[i]].name);
  }
  if (ids.size() <= kNamed) return text;
  // Ranks compare labels, so the units that are not named must still tell two calls apart.
  const auto digest = static_cast<std::uint32_t>(hash_bytes(ids.data(), ids.size_bytes()));
  return cat(text, " and ", ids.size() - kNamed, " more (#", digest, ")");
}

void Model::check_new_name(const std::string& name) const {
  check_text(name);
  require(!name.empty(), "a tensor's name is empty");
  require(!names_.contains(name), "the model already has a tensor named \"", name, "\"");
  require(names_.size() < kMaxTensors, "a model has at most ", kMaxTensors, " tensor names");
}

Id Model::find_or_add_part(Id unit_id, DType type, bool trained, Id rule) {
  for (const Id id : units_[unit_id].parts) {
    if (parts_[id].type == type && parts_[id].trained == trained && parts_[id].rule == rule)
      return id;
  }
  units_[unit_id].parts.push_back(parts_.size());
  parts_.push_back({unit_id, type, trained, {}, 0, rule});
  return parts_.size() - 1;
}

}  // namespace sw
