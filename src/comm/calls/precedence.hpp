#pragma once

#include <cstdint>

namespace sw {

// Ranks that take different paths through a model may bring different calls to one number. If their
// precedences settle which goes first, nothing moves: that call is made again, and the others are
// *overruled*, and give their number back. Any other difference is a mismatch.
struct Precedence {
  // Lowest first. Only blocking calls of the host channel can be overruled.
  enum class Level : std::uint16_t {
    none,       // It neither overrules nor is overruled.
    idle,       // Its rank has no more passes to make, as at a step.
    bid,        // Its rank says what it needs of a model's pass.
    scheduled,  // It is the next call of a pass that all ranks know, or it gathers `held`.
  };

  Level level = Level::none;
  std::uint16_t mid_pass = 0;  // Nonzero: every rank has made a call of this pass.
  std::uint32_t model = 0;     // Tells apart the models that share a communicator.
  std::uint32_t held = 0;      // One more than the unit that a caller gathers for itself, or 0.

  [[nodiscard]] bool yields_to(const Precedence& other) const {
    if (level == Level::none || level >= other.level) return false;
    return level == Level::idle || model == other.model;
  }
  // Of two that differ. One with no level stands for no call.
  [[nodiscard]] Precedence or_higher(const Precedence& other) const {
    return other.level > level ? other : *this;
  }
};

}  // namespace sw
