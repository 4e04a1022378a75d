#include "comm/transports/net/worker.hpp"

#include <array>

#include "base/thread.hpp"

namespace sw::net {
namespace {

constexpr std::chrono::milliseconds kProgressPause{10};
constexpr std::chrono::milliseconds kProgressSleep{1000};

}  // namespace

void Worker::start(std::vector<std::string> addresses) {
  wire_->start(std::move(addresses));
  progress_thread_ = start_thread("sw-network", [this] { progress_between_calls(); });
}

bool Worker::progress() {
  if (failure_) std::rethrow_exception(failure_);
  if (!wire_->progress()) return false;
  wake_sleepers();
  return true;
}

void Worker::wake_sleepers() const {
  for (const Wakeup& sleeper : sleepers_) sleeper.signal();
}

void Worker::sleep(std::unique_lock<std::mutex>& lock) {
  if (!wire_->arm()) return;
  if (spare_wakeups_.empty()) spare_wakeups_.emplace_back();
  const auto wakeup = spare_wakeups_.begin();
  sleepers_.splice(sleepers_.end(), spare_wakeups_, wakeup);
  std::array<pollfd, 2> interests{wakeup->interest(), pollfd{wire_->events(), POLLIN, 0}};
  lock.unlock();
  poll(interests.data(), interests.size(), static_cast<int>(kPollInterval.count()));
  if (interests[0].revents != 0) wakeup->clear();
  lock.lock();
  spare_wakeups_.splice(spare_wakeups_.end(), sleepers_, wakeup);
}

void Worker::flush(double seconds) {
  if (!closed_) wire_->flush(seconds);
}

void Worker::close() noexcept {
  if (std::exchange(closed_, true)) return;
  closing_.signal();
  if (progress_thread_.joinable()) progress_thread_.join();

  std::vector<Transfer> unfinished;
  for (std::deque<Transfer>& queue : queues_) {
    unfinished.insert(unfinished.end(), queue.begin(), queue.end());
    queue.clear();
  }
  wire_->close(unfinished);
}

// A send that is done for this rank may still have bytes queued in the wire, and peers need answers
// in order to connect and to flush. This thread sees to both between calls. Its pauses keep it from
// competing for the events of a call that is running.
void Worker::progress_between_calls() noexcept {
  std::array<pollfd, 2> interests{closing_.interest(), pollfd{wire_->events(), POLLIN, 0}};
  while (interests[0].revents == 0) {
    if (progress_if_idle()) poll(interests.data(), 2, static_cast<int>(kProgressSleep.count()));
    poll(interests.data(), 1, static_cast<int>(kProgressPause.count()));
  }
}

// Returns whether the wire is armed.
bool Worker::progress_if_idle() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !sleepers_.empty() || failure_) return false;
  try {
    while (progress()) {
    }
    return wire_->arm();
  } catch (...) {
    failure_ = std::current_exception();
    return false;
  }
}

void Transfers::send(int peer, Phase phase, const void* data, std::size_t bytes) {
  if (bytes == 0) return;
  worker_.wire_->send(pending_->emplace_back(Transfer{peer, phase, false}), data, bytes);
}

void Transfers::receive(int peer, Phase phase, void* data, std::size_t bytes) {
  if (bytes == 0) return;
  worker_.wire_->receive(pending_->emplace_back(Transfer{peer, phase, true}), data, bytes);
}

Ticket Transfers::finished() {
  for (; !pending_->empty() && worker_.wire_->retire(pending_->front()); ++retired_) {
    pending_->pop_front();
  }
  return retired_;
}

std::optional<Transfers::Break> Transfers::find_break() const {
  for (const Transfer& transfer : *pending_) {
    if (std::string reason = worker_.wire_->fault_of(transfer); !reason.empty()) {
      return Break{transfer.peer, std::move(reason)};
    }
  }
  return std::nullopt;
}

}  // namespace sw::net
