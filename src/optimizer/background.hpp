#pragma once

#include <cstddef>

namespace sw {

// What a step knows of a save that goes on beside training. The save has stages, between which the
// ranks must agree, and a step's own exchange tells when all of them have ended one.
class BackgroundSave {
 public:
  virtual ~BackgroundSave() = default;

  // Whether a save is under way, and this rank has ended its part of the current stage.
  [[nodiscard]] virtual bool stage_ended() const = 0;
  // Collective over the slices. Begins the next stage. It throws only a communicator's failure.
  virtual void advance() = 0;
  [[nodiscard]] virtual std::size_t snapshot_bytes() const = 0;
};

}  // namespace sw
