#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace sw::net {

// Ends another thread's poll.
class Wakeup {
 public:
  Wakeup() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!event_) fail_errno("can't make an eventfd");
  }

  [[nodiscard]] pollfd interest() const { return {event_.get(), POLLIN, 0}; }
  void signal() const { eventfd_write(event_.get(), 1); }
  void clear() const {
    eventfd_t ignored = 0;
    eventfd_read(event_.get(), &ignored);
  }

 private:
  Descriptor event_;
};

}  // namespace sw::net
