// How host code, such as a transport, puts work on a stream of the host device.
#pragma once

#include <functional>
#include <utility>

#include "base/error.hpp"
#include "base/trace.hpp"
#include "device/device.hpp"

namespace sw {

class HostStream : public Stream {
 public:
  using Task = std::function<void()>;
  using Dropped = std::function<void(const Error&)>;

  // Every stream of a host device is a HostStream.
  static HostStream& of(Stream& stream) { return static_cast<HostStream&>(stream); }

  // Runs `task` in stream order; it may block, and it fails the stream by throwing. If earlier work
  // has failed, `dropped` (which may be empty) gets that error instead. Both are destroyed before
  // a later event is done.
  virtual void enqueue(Task task, Dropped dropped) = 0;

  // As enqueue, but the inline stream calls `work` where it lies, with no allocation. Work that
  // would have to copy a span for the queue should test runs_inline() itself.
  template <class Work>
  void run(Work&& work) {
    if (runs_inline()) {
      work();
    } else {
      enqueue(std::forward<Work>(work), {});
    }
  }
};

// Runs work at once, on the calling thread, and throws its failures. Any thread may use it.
std::unique_ptr<HostStream> make_inline_stream(trace::Track track = {});
// A queue with a thread, which starts with the first task and sleeps while the queue is empty.
std::unique_ptr<HostStream> make_queue_stream(const char* purpose, trace::Track track = {});
std::unique_ptr<Event> make_host_event();

}  // namespace sw
