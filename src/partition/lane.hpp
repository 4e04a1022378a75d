// Ordering work across streams.
#pragma once

#include <memory>

#include "comm/communicator.hpp"

namespace sw {

using Mark = std::shared_ptr<Event>;

// Marks the work that is on `stream` now.
Mark mark(Device& device, Stream& stream);

// A side stream for one purpose. Without overlap it stands for whichever stream the caller gives.
class Lane {
 public:
  Lane(Communicator& comm, const char* purpose, bool overlap);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() { drain(); }

  Stream& stream(Stream& caller) { return own_ ? *own_ : caller; }

  // Notes that work on the caller's stream uses the owner's memory.
  void note(Stream& caller) { caller.record(*noted_); }
  // Makes `caller` wait for the noted work, which may have been on another of the caller's streams.
  void follow(Stream& caller) { caller.wait(*noted_); }

  // Waits for the lane's work and for noted work, so that the owner can free its memory.
  void drain() noexcept;

 private:
  Communicator& comm_;
  std::unique_ptr<Stream> own_;
  std::unique_ptr<Event> noted_;
};

}  // namespace sw
