#pragma once

#include <memory>

#include "device/memory.hpp"

namespace sw::cuda {

// Work on a GPU that may wait for other ranks.
class Traffic {
 public:
  virtual ~Traffic() = default;
  // Whether all of it has ended. Does not block.
  virtual bool idle() noexcept = 0;
  // Whether waiting for it has been given up.
  [[nodiscard]] virtual bool abandoned() const = 0;
};

// Freeing device or pinned memory waits for the whole GPU. With a collective in flight that means
// waiting for other ranks, which may be waiting for this thread. So memory is held back until no
// communicator of the process has traffic. Any thread.
namespace reclaimer {

// Keeps `traffic` until it is idle and nobody else has it. A process that exits gives its traffic a
// few seconds to end, since peers need this rank's part of it.
void watch(std::shared_ptr<Traffic> traffic);

// A buffer that hands `memory` to the reclaimer when it is dropped.
Buffer guard(Buffer memory);

// Frees what is held back, if there is no traffic. Cheap when there is nothing to free.
void collect() noexcept;
// Frees it whatever the traffic, and may block. Returns whether there was any.
bool collect_now() noexcept;

}  // namespace reclaimer
}  // namespace sw::cuda
