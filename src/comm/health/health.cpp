#include "comm/health/health.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace sw {
namespace {

constexpr const char* kJoinAdvice =
    "a rank that makes fewer passes through a model than others must wait for them in that model's "
    "step or join (shardwire.torch.join, sw_prefetch_join)";

std::string describe_call(const Signature& call) {
  return cat(name_of(call), ", ", describe(call));
}

// The error as peers should see it. A failure of the whole job reads the same everywhere, while
// this rank's own failure gets the rank's name.
Error error_for_peers(const Error& error, const Roster& roster) {
  switch (error.status()) {
    case SW_ERROR_MISMATCH:
    case SW_ERROR_PEER:
    case SW_ERROR_TIMEOUT:
      return error;
    case SW_ERROR_ABORTED:
      return {SW_ERROR_ABORTED, cat(roster.describe(roster.rank), ": ", error.what())};
    default:
      return {SW_ERROR_PEER, cat(roster.describe(roster.rank), " failed: ", error.what())};
  }
}

}  // namespace

void Health::check_slowly() {
  if (!poisoned()) {
    try {
      limits_.check_cancel();
      return;
    } catch (const Error& error) {
      poison(error);
    }
  }
  const std::lock_guard lock(mutex_);
  throw failure_.value_or(Error(SW_ERROR_MEMORY, "out of host memory"));
}

bool Health::keep_first(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (poisoned()) return false;
  poisoned_.store(true, std::memory_order_release);
  std::string report = error.what();
  if (remembered_ > 0) report += cat("\nlast calls of rank ", roster_.rank, ":");
  for (std::size_t i = remembered_ - std::min(remembered_, kHistory); i < remembered_; ++i) {
    report += cat("\n  ", describe_call(history_[i % kHistory]));
  }
  failure_.emplace(error.status(), report);
  log_warn("rank ", roster_.rank, ": ", report);
  for (const auto& follower : followers_) {
    if (const auto alive = follower.lock()) (*alive)(error);
  }
  return true;
}

void Health::poison(const Error& error) noexcept {
  // Peers are told first: once a call of this rank has thrown, its buffers may change under them.
  const std::lock_guard lock(messenger_mutex_);
  try {
    if (!poisoned() && messenger_) messenger_(error_for_peers(error, roster_));
    keep_first(error);
  } catch (const std::bad_alloc&) {
    poisoned_.store(true, std::memory_order_release);
  }
}

void Health::adopt(const Error& error) noexcept {
  try {
    keep_first(error);
  } catch (const std::bad_alloc&) {
    poisoned_.store(true, std::memory_order_release);
  }
}

void Health::raise(const Error& error) {
  poison(error);
  check_slowly();
  throw error;
}

void Health::set_messenger(std::function<void(const Error&)> messenger) {
  const std::lock_guard lock(messenger_mutex_);
  messenger_ = std::move(messenger);
}

void Health::add_follower(const std::shared_ptr<const Follower>& follower) {
  const std::lock_guard lock(mutex_);
  std::erase_if(followers_, [](const auto& earlier) { return earlier.expired(); });
  followers_.push_back(follower);
}

Error Health::peer_error(int rank, const char* fate, const Signature* during) const {
  std::string text = cat(roster_.describe(rank), " ", fate);
  if (during != nullptr) text += cat(" during ", describe_call(*during));
  if (during != nullptr && during->precedence.level > Precedence::Level::idle &&
      std::string_view(fate) == "left the job") {
    text += cat("; ", kJoinAdvice, ", also before it ends");
  }
  return {SW_ERROR_PEER, text};
}

Error Health::timeout_error(std::span<const int> absent, const Signature& during) const {
  const bool one = absent.size() == 1;
  std::string text = cat(roster_.describe(absent), one ? " has" : " have", " not arrived at ",
                         describe_call(during), " after ", limits_.timeout, " s; ",
                         one ? "it is" : "they are", " alive but ");
  if (during.precedence.mid_pass != 0) {
    text +=
        "slow or stalled inside the same pass. If the model makes collective calls of its own "
        "there, such as those of torch.distributed, ranks that take different paths can wait for "
        "each other for ever. Every rank must make each such call, after a join "
        "(shardwire.torch.join, sw_prefetch_join)";
    return {SW_ERROR_TIMEOUT, text};
  }
  text += "stalled or busy elsewhere; ";
  if (during.precedence.level > Precedence::Level::idle) {
    text += cat(kJoinAdvice, ", not in another collective or model; ");
  }
  text += "if the delay is expected, raise SHARDWIRE_TIMEOUT, or the timeout that the program sets";
  return {SW_ERROR_TIMEOUT, text};
}

void Health::remember(const Signature& call) {
  const std::lock_guard lock(mutex_);
  history_[remembered_++ % kHistory].assign(call);
}

}  // namespace sw
