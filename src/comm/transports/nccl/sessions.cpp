#include "comm/transports/nccl/sessions.hpp"

#include <algorithm>
#include <future>

namespace sw::nccl {
namespace {

std::uint64_t digest_of(const Teams* teams) { return teams == nullptr ? 0 : teams->digest(); }

}  // namespace

void Sessions::add(const Teams* teams, std::shared_ptr<Session> session) {
  const std::lock_guard lock(mutex_);
  if (aborted_) session->abort();
  entries_.push_back({digest_of(teams), std::move(session)});
}

Session* Sessions::find(const Teams* teams) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(entries_, digest_of(teams), &Entry::digest);
  return found == entries_.end() ? nullptr : found->session.get();
}

std::vector<Sessions::Entry> Sessions::entries() const {
  const std::lock_guard lock(mutex_);
  return entries_;
}

void Sessions::poll() const {
  for (const Entry& entry : entries()) entry.session->poll();
}

// An abort frees device memory, which waits for the other sessions' kernels. So all abort at once.
bool Sessions::abort() noexcept {
  std::unique_lock lock(mutex_);
  aborted_ = true;
  const std::vector<Entry> all = entries_;
  lock.unlock();
  std::vector<std::future<bool>> teams;
  for (const Entry& entry : std::span(all).subspan(1)) {
    // With no policy, it runs on this thread if no other can be made.
    teams.push_back(std::async([&entry] { return entry.session->abort(); }));
  }
  bool ended = all.front().session->abort();
  for (std::future<bool>& team : teams) ended = team.get() && ended;
  return ended;
}

void Sessions::close() const noexcept {
  for (const Entry& entry : entries()) entry.session->close();
}

}  // namespace sw::nccl
