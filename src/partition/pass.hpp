#pragma once

#include <vector>

#include "shard/model.hpp"

namespace sw {

// The values are those of the C API.
enum class Pass : std::int32_t { forward, backward, evaluate };

// Which pass is under way, and which units it is inside. Each call refuses to go out of order.
class PassState {
 public:
  explicit PassState(const Model& model) : model_(model), depths_(model.units().size()) {}

  void begin(Pass pass);
  void enter(Id unit);
  void leave(Id unit);
  void end();

  // Refuse what those calls would, and change nothing.
  void require_may_enter(Id unit) const;
  void require_may_leave(Id unit) const;
  void require_may_end() const;
  // Refuses `call` while a pass is under way.
  void require_between_passes(const char* call) const;

  [[nodiscard]] bool in(Pass pass) const { return active_ && pass_ == pass; }
  // Of the pass that is under way, or else of the last.
  [[nodiscard]] Pass kind() const { return pass_; }
  [[nodiscard]] bool entered(Id unit) const { return depths_[unit] > 0; }

 private:
  const Model& model_;
  bool active_ = false;
  Pass pass_ = Pass::forward;
  std::vector<std::size_t> depths_;
};

}  // namespace sw
