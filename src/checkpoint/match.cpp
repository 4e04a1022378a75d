#include "checkpoint/match.hpp"

#include <unordered_map>
#include <unordered_set>

#include "checkpoint/json.hpp"

namespace sw::checkpoint {
namespace {

constexpr std::size_t kMaxListed = 6;

std::string describe_role(std::optional<std::size_t> group) {
  return group ? cat("in group ", *group) : "frozen";
}

class Matcher {
 public:
  Matcher(const Manifest& manifest, std::span<const RuleRecord> rules, const Request& request)
      : manifest_(manifest), rules_(rules), request_(request) {
    for (const TensorRecord& tensor : manifest.tensors) {
      tensors_[tensor.name] = &tensor;
      for (const std::string& alias : tensor.aliases) tensors_[alias] = &tensor;
    }
    for (const BufferRecord& buffer : manifest.buffers) buffers_[buffer.name] = &buffer;
  }

  const TensorRecord* find(const TensorSpec& tensor) {
    const TensorRecord* saved = lookup(tensors_, tensor.name);
    for (const std::string& alias : tensor.aliases) {
      const TensorRecord* other = lookup(tensors_, alias);
      if (saved == nullptr) saved = other;
      if (other != nullptr && other != saved) {
        differences_.push_back(cat(quote(saved->name), " and ", quote(other->name),
                                   " are tied in the model but not in the checkpoint"));
      }
    }
    if (saved == nullptr) {
      lacking(tensor.name, "checkpoint");
      return nullptr;
    }
    compare(tensor.name, saved->type, array_type(tensor));
    if (!request_.weights_only) compare_training(*saved, tensor);
    return saved;
  }

  const BufferRecord* find(const CallerBuffer& buffer) {
    const BufferRecord* saved = lookup(buffers_, buffer.name);
    if (saved == nullptr) {
      lacking(buffer.name, "checkpoint");
    } else {
      compare(buffer.name, saved->type, buffer.type);
    }
    return saved;
  }

  template <class Record>
  void check_all_found(const std::vector<Record>& records) {
    for (const Record& record : records) {
      if (!found_.contains(&record)) lacking(record.name, "model");
    }
  }

  [[nodiscard]] bool found_any() const { return !found_.empty(); }
  [[nodiscard]] std::vector<std::string> differences() && { return std::move(differences_); }

 private:
  template <class Record>
  using Index = std::unordered_map<std::string_view, const Record*>;

  template <class Record>
  const Record* lookup(const Index<Record>& index, const std::string& name) {
    const auto found = index.find(name);
    if (found == index.end()) return nullptr;
    found_.insert(found->second);
    return found->second;
  }

  void lacking(const std::string& name, const char* side) {
    if (!request_.partial) differences_.push_back(cat(quote(name), " is not in the ", side));
  }

  void differ(const std::string& name, const std::string& saved, const std::string& live) {
    differences_.push_back(
        cat(quote(name), " is ", saved, " in the checkpoint but ", live, " in the model"));
  }

  void compare(const std::string& name, const ArrayType& saved, const ArrayType& live) {
    if (saved.shape != live.shape || !saved.element.converts_to(live.element)) {
      differ(name, saved.describe(), live.describe());
    }
  }

  void compare_training(const TensorRecord& saved, const TensorSpec& tensor) {
    std::optional<std::size_t> group;
    if (tensor.trained()) group = static_cast<std::size_t>(tensor.group);
    if (saved.group && group) {
      const RuleRecord& rule = manifest_.optimizer.value().rule_of(*saved.group);
      const RuleRecord& live = rules_[tensor.rule];
      if (!rule.matches(live)) {
        return differ(tensor.name, "trained with " + rule.describe(), "with " + live.describe());
      }
    }
    if (saved.group != group) differ(tensor.name, describe_role(saved.group), describe_role(group));
  }

  const Manifest& manifest_;
  std::span<const RuleRecord> rules_;
  const Request& request_;
  Index<TensorRecord> tensors_;
  Index<BufferRecord> buffers_;
  std::unordered_set<const void*> found_;
  std::vector<std::string> differences_;
};

}  // namespace

Match match(const Reader& reader, const Model& model, std::span<const RuleRecord> rules,
            const Request& request) {
  const Manifest& manifest = reader.manifest();
  Matcher matcher(manifest, rules, request);
  Match result;
  for (const TensorSpec& tensor : model.tensors()) result.tensors.push_back(matcher.find(tensor));
  matcher.check_all_found(manifest.tensors);
  if (request.extras != nullptr) {
    for (const CallerBuffer& buffer : request.extras->buffers) {
      result.buffers.push_back(matcher.find(buffer));
    }
    matcher.check_all_found(manifest.buffers);
  }

  const bool unrelated = !matcher.found_any() && !manifest.tensors.empty();
  std::vector<std::string> differences = std::move(matcher).differences();
  if (unrelated) {
    differences.insert(differences.begin(), cat("the model has none of its tensors, such as ",
                                                quote(manifest.tensors[0].name)));
  }
  if (differences.empty()) return result;
  const std::size_t total = differences.size();
  differences.resize(std::min(total, kMaxListed));
  refuse("the checkpoint \"", reader.folder(),
         "\" does not fit the model: ", joined(differences, "; ", std::identity()),
         total > kMaxListed ? cat("; and ", total - kMaxListed, " more") : "");
}

}  // namespace sw::checkpoint
