#include "partition/pass.hpp"

#include "base/error.hpp"

namespace sw {

PassState::PassState(const Model& model) : model_(model) {
  for (Position& position : positions_) position.depths.resize(model.units().size());
}

void PassState::begin(Tracks tracks, Pass pass) {
  for (const Track track : tracks) require_between_passes(track, "beginning a pass");
  for (const Track track : tracks) of(track).pass = pass;
}

void PassState::enter(Tracks tracks, Id unit) {
  model_.check_unit(unit);
  for (const Track track : tracks) {
    require_state(current(track) != Pass::none, "unit \"", model_.units()[unit].name,
                  "\" is entered outside a pass");
  }
  for (const Track track : tracks) ++of(track).depths[unit];
}

void PassState::leave(Tracks tracks, Id unit) {
  model_.check_unit(unit);
  for (const Track track : tracks) {
    require_state(entered(track, unit), "unit \"", model_.units()[unit].name,
                  "\" is left but not entered");
  }
  for (const Track track : tracks) --of(track).depths[unit];
}

void PassState::end(Tracks tracks) {
  for (const Track track : tracks) {
    require_state(current(track) != Pass::none, "there is no pass to end");
  }
  for (const Track track : tracks) {
    of(track).pass = Pass::none;
    std::ranges::fill(of(track).depths, 0);
  }
}

void PassState::require_between_passes(Track track, const char* call) const {
  require_state(current(track) == Pass::none, call, " needs the ",
                current(track) == Pass::backward ? "backward" : "forward",
                " pass to be ended first");
}

}  // namespace sw
