// A rank's timeline, in the Trace Event format that Perfetto opens.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace sw::trace {

// Nanoseconds on the steady clock.
std::int64_t now();

// One rank's file. Events go straight to it, and it is whole JSON after each, so it takes no memory
// and survives a crash. Any thread may use it. In a forked child it writes nothing.
class Timeline;

// Null, which turns every use below into a test of a pointer, unless SHARDWIRE_TRACE is set.
// Communicators of one process that have the same rank share a file.
std::shared_ptr<Timeline> open(int rank);

// "run.json" and "run" give "run.rank3.json"; "folder/" gives "folder/rank3.json".
std::string file_name(std::string_view path, int rank);

// A row of the timeline, such as a stream's. `category` is a literal, and `name` is any bytes.
class Track {
 public:
  Track() = default;
  Track(std::shared_ptr<Timeline> timeline, std::string_view name);

  explicit operator bool() const { return timeline_ != nullptr; }

  // Ranges nest. One that never ends shows where a rank hung or died.
  void begin(const char* category, std::string_view name) const noexcept;
  void end() const noexcept;
  // For work that was timed elsewhere, in now()'s time.
  void span(const char* category, std::string_view name, std::int64_t start,
            std::int64_t stop) const noexcept;

 private:
  std::shared_ptr<Timeline> timeline_;
  int id_ = 0;
};

// A range on the calling thread's own row, such as a wait. The timeline must outlive it.
class ThreadRange {
 public:
  ThreadRange(Timeline* timeline, const char* category, std::string_view name) noexcept;
  ThreadRange(const ThreadRange&) = delete;
  ThreadRange& operator=(const ThreadRange&) = delete;
  ~ThreadRange();

 private:
  Timeline* timeline_;
};

}  // namespace sw::trace
