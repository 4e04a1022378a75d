#include "partition/pass.hpp"

#include "base/error.hpp"

namespace sw {
namespace {

std::span<const Track> each_of(Tracks tracks) {
  static constexpr std::array kAll{Track::weights, Track::gradients};
  return {kAll.begin() + (has(tracks, Track::weights) ? 0 : 1),
          kAll.end() - (has(tracks, Track::gradients) ? 0 : 1)};
}

}  // namespace

PassState::PassState(const Model& model) : model_(model) {
  for (Position& position : positions_) position.depths.resize(model.units().size());
}

void PassState::begin(Tracks tracks, Pass pass) {
  for (const Track track : each_of(tracks)) require_between_passes(track, "beginning a pass");
  for (const Track track : each_of(tracks)) of(track).pass = pass;
}

void PassState::enter(Tracks tracks, Id unit) {
  model_.check_unit(unit);
  for (const Track track : each_of(tracks)) {
    require_state(current(track) != Pass::none, "unit \"", model_.units()[unit].name,
                  "\" is entered outside a pass");
  }
  for (const Track track : each_of(tracks)) ++of(track).depths[unit];
}

void PassState::leave(Tracks tracks, Id unit) {
  model_.check_unit(unit);
  for (const Track track : each_of(tracks)) {
    require_state(entered(track, unit), "unit \"", model_.units()[unit].name,
                  "\" is left but not entered");
  }
  for (const Track track : each_of(tracks)) --of(track).depths[unit];
}

void PassState::end(Tracks tracks) {
  for (const Track track : each_of(tracks)) {
    require_state(current(track) != Pass::none, "there is no pass to end");
  }
  for (const Track track : each_of(tracks)) {
    of(track).pass = Pass::none;
    std::ranges::fill(of(track).depths, 0);
  }
}

void PassState::require_no_update(const char* call) const {
  require_state(!updating_, call, " needs the update to be ended first");
}

void PassState::require_between_passes(Track track, const char* call) const {
  require_no_update(call);
  require_state(current(track) == Pass::none, call, " needs the ",
                current(track) == Pass::backward ? "backward" : "forward",
                " pass to be ended first");
}

}  // namespace sw
