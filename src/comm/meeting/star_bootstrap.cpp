#include "comm/meeting/star_bootstrap.hpp"

#include <unistd.h>

#include <algorithm>

#include "base/hash.hpp"
#include "comm/health/roster.hpp"
#include "comm/meeting/interfaces.hpp"

namespace sw::net {
namespace {

// How long past its timeout a rank waits for rank 0 to say who is missing.
constexpr double kAnswerSeconds = 2;
constexpr std::size_t kMaxRanksNamed = 16;
// How often, at most, rank 0 names the absent ranks to the others before their notices are due.
constexpr double kTellings = 10;
constexpr const char* kLocalAdvice =
    "start every rank with the same job name and the same version of Shardwire, and set "
    "SHARDWIRE_ADDR if they are on several machines";

void check_step(int rank, const std::string& bytes, std::size_t expected) {
  if (bytes.size() == expected) return;
  fail(SW_ERROR_MISMATCH, "rank ", rank, " is at another step of starting the job");
}

}  // namespace

Introduction introduce(int rank, int size, std::string job) {
  const Member self = Member::self();
  return {.version = cat(SW_VERSION_MAJOR, ".", SW_VERSION_MINOR, ".", SW_VERSION_PATCH),
          .job = std::move(job),
          .rank = rank,
          .size = size,
          .who = cat("pid ", self.pid, " on ", self.host.data()),
          .parent = getppid()};
}

// Ranks of two releases are told that their versions differ only if both derive the same name.
// Otherwise each waits for the other until its timeout.
Address local_address_of(const std::string& name) {
  return Address::local(cat("shardwire-job-", geteuid(), "-", hash_text(name)));
}

StarBootstrap::StarBootstrap(std::shared_ptr<Listener> listener, const WaitLimits& limits)
    : limits_(limits),
      notice_(0, limits),
      size_(static_cast<int>(listener->members().size())),
      links_(size_),
      listener_(std::move(listener)),
      parts_(size_) {
  sharing_failure([&] {
    await_ranks([&](int rank) { return !listener_->members()[rank].empty(); });
    listener_->release_name();
    answer({});
  });
  for (const Link& link : links_) {
    if (link.open()) remember_source(link.local_address());
  }
}

StarBootstrap::StarBootstrap(const ConnectOptions& options, const Introduction& self,
                             const Key& key)
    : limits_(options.limits),
      notice_(self.rank, options.limits),
      rank_(self.rank),
      size_(self.size) {
  Admission admission = connect_to_leader(options, self, key);
  remember_source(admission.link.local_address());
  leader_ = std::move(admission.leader);
  links_.push_back(std::move(admission.link));
  sharing_failure([&] { await_answer(); });
}

void StarBootstrap::all_gather(const void* mine, void* all, std::size_t bytes) {
  std::string gathered(static_cast<const char*>(mine), bytes);
  sharing_failure([&] {
    if (rank_ != 0) {
      links_[0].send(FrameType::gather, gathered);
      gathered = await_answer();
      check_step(0, gathered, bytes * size_);
      return;
    }
    await_ranks([&](int rank) { return parts_[rank].has_value(); });
    for (int rank = 1; rank < size_; ++rank) {
      const std::string part = std::exchange(parts_[rank], std::nullopt).value_or("");
      check_step(rank, part, bytes);
      gathered += part;
    }
    answer(gathered);
  });
  std::ranges::copy(gathered, static_cast<char*>(all));
}

std::shared_ptr<Listener> StarBootstrap::listener_of(const Bootstrap& bootstrap) {
  const auto* star = dynamic_cast<const StarBootstrap*>(&bootstrap);
  if (star == nullptr || star->rank_ != 0 || star->listener_->address().is_local()) return nullptr;
  return star->listener_;
}

void StarBootstrap::sharing_failure(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    const bool exhausted = listener_ && listener_->exhausted();
    if (listener_ && !exhausted) listener_->release_name();
    const bool names_a_rank = std::string_view(error.what()).starts_with("rank");
    const std::string failure = write_failure(
        names_a_rank ? error : Error(error.status(), cat("rank ", rank_, ": ", error.what())));
    for (Link& link : links_) link.send(FrameType::failure, failure);
    if (exhausted) {
      links_.clear();
      listener_->turn_away(kAnswerSeconds);
    }
    throw;
  }
}

void StarBootstrap::await_ranks(const std::function<bool(int)>& arrived) {
  double told_at = 0;
  std::vector<int> told;
  for (const Deadline deadline(limits_.timeout);; sleep()) {
    listener_->serve(links_);
    std::vector<int> absent;
    std::string timeout = deadline.expired() ? cat(limits_.timeout) : "";  // One that has run out.
    for (int rank = 1; rank < size_; ++rank) {
      while (std::optional<Frame> frame = links_[rank].open() ? receive(rank) : std::nullopt) {
        if (frame->type == FrameType::gather) parts_[rank] = std::move(frame->payload);
        // A complaint that precedes the rank's part is about the step before, which has ended.
        if (frame->type == FrameType::overdue && arrived(rank)) timeout = printable(frame->payload);
      }
      if (!arrived(rank)) absent.push_back(rank);
    }
    if (absent.empty()) return;
    if (notice_.due(deadline)) notice_.give(awaited(absent), advice());
    // The ranks that wait with this one have their own clocks, and need the names in time.
    if (absent != told && deadline.elapsed() >= told_at + limits_.notice / kTellings) {
      const std::string names = awaited(absent);
      for (int rank = 1; rank < size_; ++rank) {
        if (arrived(rank)) links_[rank].send(FrameType::awaited, names);
      }
      told = absent;
      told_at = deadline.elapsed();
    }
    if (!timeout.empty()) throw lateness(absent, timeout);
  }
}

// Each link is flushed before the next is filled, or rank 0 would hold a copy for each rank.
void StarBootstrap::answer(std::string_view all) {
  for (int rank = 1; rank < size_; ++rank) {
    Link& link = links_[rank];
    link.send(FrameType::gather, all);
    for (const Deadline deadline(limits_.timeout); !link.flush();) {
      limits_.check_cancel();
      if (deadline.expired()) throw lateness({rank}, cat(limits_.timeout));
      pollfd interest = link.interest();
      wait_for_any({&interest, 1}, kPollInterval);
    }
  }
}

std::string StarBootstrap::await_answer() {
  const Deadline deadline(limits_.timeout);
  std::string names = describe(0);
  for (bool asked = false;; sleep()) {
    while (std::optional<Frame> frame = receive(0)) {
      if (frame->type == FrameType::gather) return std::move(frame->payload);
      if (frame->type == FrameType::awaited) names = printable(frame->payload);
    }
    if (notice_.due(deadline)) notice_.give(names, "");
    if (deadline.elapsed() > limits_.timeout + kAnswerSeconds) {
      throw lateness({0}, cat(limits_.timeout));
    }
    if (deadline.expired() && !std::exchange(asked, true)) {
      links_[0].send(FrameType::overdue, cat(limits_.timeout));
    }
  }
}

// Throws if `rank` has failed or is gone.
std::optional<Frame> StarBootstrap::receive(int rank) {
  Link& link = links_[rank];
  std::optional<Frame> frame = link.receive();
  if (frame && frame->type == FrameType::failure) throw read_failure(frame->payload);
  if (frame || link.open()) return frame;
  fail(SW_ERROR_PEER, describe(rank), " ",
       link.state() == Link::State::closed ? "exited or gave up" : fate_of(link.state()),
       " while the job was starting");
}

void StarBootstrap::sleep() {
  limits_.check_cancel();
  std::vector<pollfd> interests;
  for (const Link& link : links_) {
    if (link.open()) interests.push_back(link.interest());
  }
  if (listener_) listener_->add_interests(interests);
  wait_for_any(interests, kPollInterval);
}

std::string StarBootstrap::describe(int rank) const {
  const std::string& who = listener_ ? listener_->members()[rank] : leader_;
  return who.empty() ? cat("rank ", rank) : cat("rank ", rank, " (", who, ")");
}

std::string StarBootstrap::describe(const std::vector<int>& ranks) const {
  std::string text = describe(ranks.front());
  for (std::size_t i = 1; i < std::min(ranks.size(), kMaxRanksNamed); ++i) {
    text += ", " + describe(ranks[i]);
  }
  if (ranks.size() > kMaxRanksNamed) text += cat(" and ", ranks.size() - kMaxRanksNamed, " more");
  return text;
}

std::string StarBootstrap::awaited(const std::vector<int>& ranks) const {
  return describe(ranks) + (listener_->complete() ? "" : " to join at " + listener_->place());
}

std::string StarBootstrap::advice() const {
  if (listener_->complete()) return {};
  const Address& address = listener_->address();
  std::string text;
  if (address.is_local()) {
    text = kLocalAdvice;
  } else if (address.text() == address.wildcard().text()) {
    text = cat("check that SHARDWIRE_ADDR leads to ", describe(0));
  }
  if (listener_->last_refusal().empty()) return text;
  return cat(text, text.empty() ? "" : "; ", listener_->last_refusal());
}

Error StarBootstrap::lateness(const std::vector<int>& ranks, std::string_view seconds) const {
  if (!listener_ || listener_->complete()) {
    return {SW_ERROR_TIMEOUT, cat(describe(ranks), " did not answer within ", seconds,
                                  " s while the job was starting")};
  }
  const std::string more = advice();
  return {SW_ERROR_TIMEOUT, cat(describe(ranks), " did not join at ", listener_->place(),
                                " within ", seconds, " s", more.empty() ? "" : "; ", more)};
}

}  // namespace sw::net

namespace sw {
namespace {

// Rank 0 listens at `own`, and the others connect as `options` says.
std::unique_ptr<Bootstrap> meet(const JobOptions& job, const net::Address& own,
                                const net::ConnectOptions& options) {
  const net::Introduction self = net::introduce(job.rank, job.size, job.name);
  const net::Key key = net::key_from_token(job.token);
  if (job.rank != 0) return std::make_unique<net::StarBootstrap>(options, self, key);
  auto listener = std::make_shared<net::Listener>(
      own, self, [key](int) { return key; }, job.limits);
  return std::make_unique<net::StarBootstrap>(std::move(listener), job.limits);
}

}  // namespace

std::unique_ptr<Bootstrap> meet_on_this_machine(const JobOptions& job) {
  const net::Address address = net::local_address_of(job.name);
  return meet(job, address,
              {.addresses = {address}, .limits = job.limits, .advice = net::kLocalAdvice});
}

std::unique_ptr<Bootstrap> meet_at_address(const JobOptions& job) {
  const net::HostAndPort place = net::parse_address(job.address);
  require(!job.token.empty(),
          "a job with an address needs a token; set SHARDWIRE_TOKEN to the same ",
          "random text on every rank, such as that of `openssl rand -hex 16`");
  const bool literal = net::is_literal(place.host);
  const net::ConnectOptions options{
      .addresses = net::await_name(place, job.rank, job.limits),
      .limits = job.limits,
      .advice = "check that rank 0 runs there, and that no firewall blocks the port",
      .name = literal ? std::nullopt : std::optional(place)};
  // Debian resolves a machine's own name to 127.0.1.1, which other machines can't reach. And the
  // address of a Kubernetes service or of a NAT leads to rank 0's machine without being its own.
  const net::Address& first = options.addresses.front();
  const bool indirect = first.is_loopback() ? !literal : job.rank == 0 && net::is_foreign(first);
  return meet(job, indirect ? first.wildcard() : first, options);
}

}  // namespace sw
