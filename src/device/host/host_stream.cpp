#include "device/host/host_stream.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "base/thread.hpp"

namespace sw {
namespace {

// One record of an event. Whoever waits holds it, so the event itself may move on.
class Mark {
 public:
  void reach(const std::optional<Error>& failure) {
    {
      const std::lock_guard lock(mutex_);
      failure_ = failure;
      reached_ = true;
    }
    changed_.notify_all();
  }

  bool wait_for(double seconds) {
    constexpr double kLongest = 1e9;  // More would overflow the clock's nanoseconds.
    std::unique_lock lock(mutex_);
    if (seconds > 0) {
      const std::chrono::duration<double> span(std::min(seconds, kLongest));
      changed_.wait_for(lock, span, [&] { return reached_; });
    }
    if (failure_) throw Error(*failure_);
    return reached_;
  }

  void wait() {
    while (!wait_for(3600)) {
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool reached_ = false;
  std::optional<Error> failure_;
};

class HostEvent final : public Event {
 public:
  static HostEvent& of(Event& event) { return static_cast<HostEvent&>(event); }

  bool done() override { return wait_for(0); }
  bool wait_for(double seconds) override {
    const std::shared_ptr<Mark> latest = mark();
    return !latest || latest->wait_for(seconds);
  }

  // Null if the marked work had ended well when it was marked.
  std::shared_ptr<Mark> mark() {
    const std::lock_guard lock(mutex_);
    return mark_;
  }
  void set_mark(std::shared_ptr<Mark> mark) {
    const std::lock_guard lock(mutex_);
    mark_ = std::move(mark);
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Mark> mark_;
};

class InlineStream final : public HostStream {
 public:
  explicit InlineStream(trace::Track track) : track_(std::move(track)) {}

  [[nodiscard]] bool runs_inline() const override { return true; }
  void enqueue(Task task, Dropped /*dropped*/) override { task(); }
  void record(Event& event) override { HostEvent::of(event).set_mark(nullptr); }
  void wait(Event& event) override {
    if (const auto mark = HostEvent::of(event).mark()) mark->wait();
  }
  void begin_range(const char* category, std::string_view name) override {
    if (track_) track_.begin(category, name);
  }
  void end_range() noexcept override {
    if (track_) track_.end();
  }

 private:
  trace::Track track_;
};

class QueueStream final : public HostStream {
 public:
  QueueStream(const char* purpose, trace::Track track)
      : name_(cat("sw-", purpose)), track_(std::move(track)) {}

  ~QueueStream() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  void enqueue(Task task, Dropped dropped) override {
    {
      const std::lock_guard lock(mutex_);
      if (!thread_.joinable()) thread_ = start_thread(name_, [this] { serve(); });
      queue_.push_back({std::move(task), std::move(dropped)});
      clear_ = false;
    }
    changed_.notify_one();
  }

  void record(Event& event) override {
    std::shared_ptr<Mark> mark;
    if (!clear()) {
      mark = std::make_shared<Mark>();
      enqueue([mark] { mark->reach(std::nullopt); },
              [mark](const Error& failure) { mark->reach(failure); });
    }
    HostEvent::of(event).set_mark(std::move(mark));
  }

  void wait(Event& event) override {
    if (const auto mark = HostEvent::of(event).mark()) enqueue([mark] { mark->wait(); }, {});
  }

  void begin_range(const char* category, std::string_view name) override {
    if (!track_) return;
    enqueue_anyway([this, category, text = std::string(name)] { track_.begin(category, text); });
  }

  void end_range() noexcept override {
    if (!track_) return;
    try {
      enqueue_anyway([this] { track_.end(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the range just stays open.
    }
  }

 private:
  struct Entry {
    Task task;
    Dropped dropped;
  };

  bool clear() {
    const std::lock_guard lock(mutex_);
    return clear_;
  }

  void enqueue_anyway(const Task& task) {
    enqueue(task, [task](const Error&) { task(); });
  }

  void serve() {
    std::optional<Error> failure;
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
      if (queue_.empty()) return;
      Entry entry = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      try {
        if (!failure) {
          entry.task();
        } else if (entry.dropped) {
          entry.dropped(*failure);
        }
      } catch (...) {
        if (!failure) failure = current_error();
      }
      entry = {};
      lock.lock();
      clear_ = queue_.empty() && !failure;
    }
  }

  const std::string name_;
  const trace::Track track_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> queue_;
  bool clear_ = true;  // Nothing is queued or running, and nothing has failed.
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<HostStream> make_inline_stream(trace::Track track) {
  return std::make_unique<InlineStream>(std::move(track));
}

std::unique_ptr<HostStream> make_queue_stream(const char* purpose, trace::Track track) {
  return std::make_unique<QueueStream>(purpose, std::move(track));
}

std::unique_ptr<Event> make_host_event() { return std::make_unique<HostEvent>(); }

}  // namespace sw
