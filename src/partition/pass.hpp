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

// Which pass is under way, and which units it is inside. A call that would go out of order on one
// of its tracks is refused, and changes none.
class PassState {
 public:
  using Tracks = std::span<const Track>;

  explicit PassState(const Model& model);

  void begin(Tracks tracks, Pass pass);
  void enter(Tracks tracks, Id unit);
  void leave(Tracks tracks, Id unit);
  // Also leaves the units that are still entered.
  void end(Tracks tracks);

  // Refuses `call` while a pass is under way.
  void require_between_passes(Track track, const char* call) const;

  [[nodiscard]] Pass current(Track track) const { return of(track).pass; }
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
};

}  // namespace sw
