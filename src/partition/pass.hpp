#pragma once

#include <array>
#include <vector>

#include "shard/model.hpp"

namespace sw {

// The values are those of the C API.
enum class Pass : std::int32_t { none = -1, forward, backward, evaluate };

// What a pass drives. The C API lets a caller drive the two apart, and a unit that is entered for
// recomputation needs its weights but is no use to the gradients' schedule.
enum class Track : std::size_t { weights, gradients };

// A set of those.
enum class Tracks : std::uint16_t { none, weights, gradients, both };
constexpr Tracks operator&(Tracks a, Tracks b) {
  return static_cast<Tracks>(static_cast<unsigned>(a) & static_cast<unsigned>(b));
}
constexpr Tracks operator-(Tracks a, Tracks b) {
  return static_cast<Tracks>(static_cast<unsigned>(a) & ~static_cast<unsigned>(b));
}
constexpr bool has(Tracks tracks, Track track) {
  return (static_cast<unsigned>(tracks) >> static_cast<unsigned>(track) & 1U) != 0;
}

// How errors name a join. The PyTorch adapter makes one before each of these calls.
inline constexpr const char* kJoinSubject =
    "a join, as before a save, a load or a use of gradients";

// Which pass the caller is in, and which units it is inside. A call that would go out of order on
// one of its tracks is refused, and changes none.
class PassState {
 public:
  explicit PassState(const Model& model);

  void begin(Tracks tracks, Pass pass);
  void enter(Tracks tracks, Id unit);
  void leave(Tracks tracks, Id unit);
  // Also leaves the units that are still entered.
  void end(Tracks tracks);

  // Says that a caller's rule has begun or ended its update.
  void set_updating(bool updating) { updating_ = updating; }
  // Refuses `call` meanwhile.
  void require_no_update(const char* call) const;

  // Refuses `call` while a pass or such an update is under way.
  void require_between_passes(Track track, const char* call) const;

  [[nodiscard]] Pass current(Track track) const { return of(track).pass; }
  [[nodiscard]] bool in_any_pass() const {
    return current(Track::weights) != Pass::none || current(Track::gradients) != Pass::none;
  }
  [[nodiscard]] bool entered(Track track, Id unit) const { return of(track).depths[unit] > 0; }

 private:
  struct Position {
    Pass pass = Pass::none;
    std::vector<std::size_t> depths;  // For each unit, its entries that were not left.
  };

  Position& of(Track track) { return positions_.at(static_cast<std::size_t>(track)); }
  [[nodiscard]] const Position& of(Track track) const {
    return positions_.at(static_cast<std::size_t>(track));
  }

  const Model& model_;
  std::array<Position, 2> positions_;
  bool updating_ = false;
};

}  // namespace sw
