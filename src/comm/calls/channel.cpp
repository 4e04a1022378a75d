#include "comm/calls/channel.hpp"

namespace sw {

template <class Condition>
void Channel::wait_until(std::unique_lock<std::mutex>& lock, std::condition_variable& changed,
                         const Condition& holds) {
  while (!holds()) {
    health_.check();
    changed.wait_for(lock, kPollInterval);
  }
}

void Channel::open(std::unique_ptr<HostTransport> transport) {
  transport_ = std::move(transport);
  health_.set_messenger([peers = transport_.get()](const Error& error) { peers->spread(error); });
}

void Channel::close() noexcept {
  wait_until_idle();
  const std::lock_guard lock(transport_mutex_);
  health_.set_messenger({});
  transport_.reset();
}

std::optional<Precedence> Channel::run(std::uint64_t ticket, const Call& call, bool moves_data) {
  std::unique_lock lock(turn_mutex_);
  wait_until(lock, turn_changed_, [&] { return turn_ >= ticket; });
  health_.check();
  std::optional<Precedence> contest;
  try {
    Call completed = call;
    if (has_counts_by_pair(call.group))
      completed.group = counts_.run(call, *transport_, health_.roster());
    if (!moves_data) completed.group = {};
    do {
      contest = transport_->run(completed);
    } while (contest && contest->level == call.signature.precedence.level);
  } catch (...) {
    health_.raise(current_error());
  }
  ++turn_;
  turn_changed_.notify_all();
  return contest;
}

void Channel::run(std::span<const SignedMessage> messages, bool background) {
  std::unique_lock lock(messages_mutex_);
  health_.check();
  ++running_;
  lock.unlock();

  bool failed = false;
  try {
    transport_->run_messages(messages, background);
  } catch (...) {
    health_.poison(current_error());
    failed = true;
  }

  lock.lock();
  --running_;
  messages_changed_.notify_all();
  if (failed) health_.check();
  messages_run_ += messages.size();
}

void Channel::wait_for(std::uint64_t calls, std::uint64_t messages) {
  {
    std::unique_lock lock(turn_mutex_);
    wait_until(lock, turn_changed_, [&] { return turn_ >= calls; });
  }
  std::unique_lock lock(messages_mutex_);
  wait_until(lock, messages_changed_, [&] { return messages_run_ >= messages; });
}

void Channel::wait_until_idle() {
  { const std::lock_guard call_has_ended(turn_mutex_); }
  std::unique_lock lock(messages_mutex_);
  messages_changed_.wait(lock, [this] { return running_ == 0; });
}

}  // namespace sw
