#include "partition/pass.hpp"

#include "base/error.hpp"

namespace sw {

void PassState::begin(Pass pass) {
  require_between_passes("beginning a pass");
  active_ = true;
  pass_ = pass;
}

void PassState::enter(Id unit) {
  require_may_enter(unit);
  ++depths_[unit];
}

void PassState::leave(Id unit) {
  require_may_leave(unit);
  --depths_[unit];
}

void PassState::end() {
  require_may_end();
  active_ = false;
  std::ranges::fill(depths_, 0);
}

void PassState::require_may_enter(Id unit) const {
  model_.check_unit(unit);
  require_state(active_, "unit \"", model_.units()[unit].name, "\" is entered outside a pass");
}

void PassState::require_may_leave(Id unit) const {
  model_.check_unit(unit);
  require_state(entered(unit), "unit \"", model_.units()[unit].name, "\" is left but not entered");
}

void PassState::require_may_end() const { require_state(active_, "there is no pass to end"); }

void PassState::require_between_passes(const char* call) const {
  require_state(!active_, call, " needs the ", pass_ == Pass::backward ? "backward" : "forward",
                " pass to be ended first");
}

}  // namespace sw
