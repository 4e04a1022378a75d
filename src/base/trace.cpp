#include "base/trace.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.hpp"

namespace sw::trace {
namespace {

// Perfetto loads a file into the browser's memory, so a longer one would be of no use.
constexpr off_t kMaxFileBytes = off_t{1} << 30;
constexpr std::size_t kMaxNameBytes = 1024;

// glibc has gettid() only from 2.30 on.
pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }
// Above every thread id that Linux gives out, so that rows of streams and of threads stay apart.
constexpr int kFirstTrack = 1 << 23;
constexpr std::string_view kClosing = "\n]\n";

std::string json_string(std::string_view text) {
  return nlohmann::json(text.substr(0, kMaxNameBytes))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string microseconds(std::int64_t nanoseconds) {
  return cat(nanoseconds / 1000, ".", std::to_string(1000 + nanoseconds % 1000).substr(1));
}

template <class Clock>
std::int64_t read_clock() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

}  // namespace

std::int64_t now() { return read_clock<std::chrono::steady_clock>(); }

class Timeline {
 public:
  Timeline(const std::string& path, int rank)
      : rank_(rank), file_(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    if (file_ < 0) fail_errno(cat("can't write the trace ", path, " (SHARDWIRE_TRACE)"));
    append(cat(R"([{"ph":"M","name":"process_name","pid":)", rank, R"(,"args":{"name":"rank )",
               rank, "\"}}"));
  }
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline() { ::close(file_); }

  [[nodiscard]] bool inherited() const { return ::getpid() != process_; }

  int add_track(std::string_view name) {
    const int id = next_track_++;
    write(id, [&] {
      return cat(R"("ph":"M","name":"thread_name","args":{"name":)", json_string(name), "}");
    });
    return id;
  }

  void begin(int track, const char* category, std::string_view name) noexcept {
    write(track, [&] { return cat(R"("ph":"B",)", title(category, name), stamp(now())); });
  }

  void end(int track) noexcept {
    write(track, [&] { return cat(R"("ph":"E")", stamp(now())); });
  }

  void span(int track, const char* category, std::string_view name, std::int64_t start,
            std::int64_t stop) noexcept {
    write(track, [&] {
      return cat(R"("ph":"X",)", title(category, name), stamp(start), R"(,"dur":)",
                 microseconds(std::max<std::int64_t>(stop - start, 0)));
    });
  }

 private:
  static std::string title(const char* category, std::string_view name) {
    return cat(R"("cat":)", json_string(category), R"(,"name":)",
               json_string(name.empty() ? category : name));
  }

  [[nodiscard]] std::string stamp(std::int64_t time) const {
    return cat(R"(,"ts":)", microseconds(time + epoch_));
  }

  template <class Fields>
  void write(int track, const Fields& fields) noexcept {
    if (stopped_ || inherited()) return;
    try {
      append(cat(",\n{", fields(), R"(,"pid":)", rank_, R"(,"tid":)", track, "}"));
    } catch (const std::exception&) {
      stopped_ = true;  // A trace must never end a job.
    }
  }

  // Each event overwrites the closing bracket and brings a new one.
  void append(std::string text) {
    text += kClosing;
    const auto bytes = static_cast<ssize_t>(text.size());
    const std::lock_guard lock(mutex_);
    if (length_ + bytes <= kMaxFileBytes &&
        ::pwrite(file_, text.data(), text.size(), length_) == bytes) {
      length_ += bytes - std::ssize(kClosing);
      return;
    }
    stopped_ = true;
    if (::pwrite(file_, kClosing.data(), kClosing.size(), length_) > 0) {
      [[maybe_unused]] const int ignored = ::ftruncate(file_, length_ + std::ssize(kClosing));
    }
  }

  const int rank_;
  const int file_;
  const pid_t process_ = ::getpid();
  // Wall-clock stamps let the files of several machines be laid side by side.
  const std::int64_t epoch_ = read_clock<std::chrono::system_clock>() - now();
  std::atomic<int> next_track_{kFirstTrack};
  std::atomic<bool> stopped_{false};
  std::mutex mutex_;
  off_t length_ = 0;
};

std::string file_name(std::string_view path, int rank) {
  if (path.ends_with('/')) return cat(path, "rank", rank, ".json");
  if (path.ends_with(".json")) path.remove_suffix(std::string_view(".json").size());
  return cat(path, ".rank", rank, ".json");
}

std::shared_ptr<Timeline> open(int rank) {
  const char* path = std::getenv("SHARDWIRE_TRACE");  // NOLINT(concurrency-mt-unsafe)
  if (path == nullptr || *path == '\0') return nullptr;

  // Kept for the life of the process, or a later communicator would wipe an earlier one's events.
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<Timeline>> files;
  const std::string name = file_name(path, rank);
  const std::lock_guard lock(mutex);
  std::shared_ptr<Timeline>& timeline = files[name];
  if (!timeline || timeline->inherited()) timeline = std::make_shared<Timeline>(name, rank);
  return timeline;
}

Track::Track(std::shared_ptr<Timeline> timeline, std::string_view name)
    : timeline_(std::move(timeline)), id_(timeline_ ? timeline_->add_track(name) : 0) {}

void Track::begin(const char* category, std::string_view name) const noexcept {
  if (timeline_) timeline_->begin(id_, category, name);
}

void Track::end() const noexcept {
  if (timeline_) timeline_->end(id_);
}

void Track::span(const char* category, std::string_view name, std::int64_t start,
                 std::int64_t stop) const noexcept {
  if (timeline_) timeline_->span(id_, category, name, start, stop);
}

ThreadRange::ThreadRange(Timeline* timeline, const char* category, std::string_view name) noexcept
    : timeline_(timeline) {
  if (timeline_ != nullptr) timeline_->begin(thread_id(), category, name);
}

ThreadRange::~ThreadRange() {
  if (timeline_ != nullptr) timeline_->end(thread_id());
}

}  // namespace sw::trace
