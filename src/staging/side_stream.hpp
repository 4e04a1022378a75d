// Ordering work across streams.
#pragma once

#include <memory>

#include "comm/communicator.hpp"

namespace sw {

using EventPtr = std::shared_ptr<Event>;

// A new event after the work that is on `stream` now.
EventPtr record_event(Device& device, Stream& stream);

// Blocks until the event is done. Unlike Communicator::wait it waits for no call's check, so any
// thread may use it.
void wait_unless_poisoned(const Communicator& comm, Event& event);

// A stream for one purpose. Without overlap it stands for whichever stream the caller gives.
class SideStream {
 public:
  SideStream(Communicator& comm, const char* purpose, bool overlap);
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream() { drain(); }

  Stream& stream(Stream& caller) { return own_ ? *own_ : caller; }

  // Records that the work on the caller's stream uses the memory of this object's owner.
  void track_use(Stream& caller) { caller.record(*last_use_); }
  // Makes `caller` wait for that use, which may have been on another of the caller's streams.
  void await_use(Stream& caller) { caller.wait(*last_use_); }

  // Waits for this stream's work and for the tracked use, so that the owner can free its memory.
  void drain() noexcept;

 private:
  Communicator& comm_;
  std::unique_ptr<Stream> own_;
  std::unique_ptr<Event> last_use_;
};

}  // namespace sw
