#include "comm/calls/channel.hpp"

namespace sw {

void Channel::open(std::unique_ptr<HostTransport> transport) {
  transport_ = std::move(transport);
  health_.set_messenger([peers = transport_.get()](const Error& error) { peers->spread(error); });
}

void Channel::close() noexcept {
  const std::lock_guard turn_lock(turn_mutex_);
  const std::lock_guard transport_lock(transport_mutex_);
  health_.set_messenger({});
  transport_.reset();
}

void Channel::run(std::uint64_t ticket, const Call& call) {
  std::unique_lock lock(turn_mutex_);
  wait_for_turn(ticket, lock);
  health_.check();
  try {
    transport_->run(call);
  } catch (...) {
    health_.raise(current_error());
  }
  ++turn_;
  turn_changed_.notify_all();
}

void Channel::wait_for_calls(std::uint64_t count) {
  std::unique_lock lock(turn_mutex_);
  wait_for_turn(count, lock);
}

void Channel::wait_for_turn(std::uint64_t ticket, std::unique_lock<std::mutex>& lock) {
  while (turn_ < ticket) {
    health_.check();
    turn_changed_.wait_for(lock, kPollInterval);
  }
}

}  // namespace sw
