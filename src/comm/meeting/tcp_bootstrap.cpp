#include "comm/meeting/tcp_bootstrap.hpp"

#include <algorithm>

#include "comm/health/roster.hpp"
#include "comm/meeting/interfaces.hpp"

namespace sw::net {
namespace {

// How long past its timeout a rank waits for rank 0 to say who is missing.
constexpr double kAnswerSeconds = 1;
constexpr int kMaxRanksNamed = 8;

}  // namespace

Introduction introduce(int rank, int size, std::string job) {
  const Member self = Member::self();
  return {.version = cat(SW_VERSION_MAJOR, ".", SW_VERSION_MINOR, ".", SW_VERSION_PATCH),
          .job = std::move(job),
          .rank = rank,
          .size = size,
          .who = cat("pid ", self.pid, " on ", self.host.data())};
}

TcpBootstrap::TcpBootstrap(std::shared_ptr<Listener> listener, const WaitLimits& limits)
    : limits_(limits),
      size_(static_cast<int>(listener->members().size())),
      listener_(std::move(listener)),
      links_(size_) {
  exchange({});
  for (const Link& link : links_) {
    if (link.open()) remember_source(link.local_address());
  }
}

TcpBootstrap::TcpBootstrap(const ConnectOptions& options, const Introduction& self, const Key& key)
    : limits_(options.limits), size_(self.size) {
  Admission admission = connect_to_leader(options, self, key);
  remember_source(admission.link.local_address());
  leader_ = std::move(admission.leader);
  links_.push_back(std::move(admission.link));
  exchange({});
}

void TcpBootstrap::all_gather(const void* mine, void* all, std::size_t bytes) {
  const std::string gathered = exchange({static_cast<const char*>(mine), bytes});
  if (gathered.size() != bytes * size_) {
    fail(SW_ERROR_MISMATCH, "ranks disagree on how the job starts; check their settings");
  }
  std::ranges::copy(gathered, static_cast<char*>(all));
}

std::shared_ptr<Listener> TcpBootstrap::listener_of(const Bootstrap& bootstrap) {
  const auto* tcp = dynamic_cast<const TcpBootstrap*>(&bootstrap);
  return tcp != nullptr ? tcp->listener_ : nullptr;
}

std::string TcpBootstrap::exchange(std::string_view mine) {
  if (!listener_) return follow(mine);
  try {
    return lead(mine);
  } catch (const Error& error) {
    for (Link& link : links_) link.send(FrameType::failure, write_error(error));
    throw;
  }
}

std::string TcpBootstrap::lead(std::string_view mine) {
  const Deadline deadline(limits_.timeout);
  Parts parts(size_);
  parts[0] = mine;
  while (!collect(parts)) {
    if (deadline.expired()) throw lateness(parts);
    sleep();
  }
  std::string all;
  for (const std::optional<std::string>& part : parts) all += part.value_or("");

  // Each link is flushed before the next is filled, or rank 0 would hold a copy for each rank.
  for (int rank = 1; rank < size_; ++rank) {
    Link& link = links_[rank];
    link.send(FrameType::gather, all);
    while (!link.flush()) {
      limits_.check_cancel();
      pollfd interest = link.interest();
      wait_for_any({&interest, 1}, kPollInterval);
    }
  }
  return all;
}

bool TcpBootstrap::collect(Parts& parts) {
  for (Listener::AdmittedRank& admitted : listener_->serve()) {
    links_[admitted.rank] = std::move(admitted.link);
  }
  bool overdue = false;
  for (int rank = 1; rank < size_; ++rank) {
    if (listener_->members()[rank].empty()) continue;
    while (std::optional<Frame> frame = links_[rank].receive()) {
      if (frame->type == FrameType::gather) parts[rank] = std::move(frame->payload);
      if (frame->type == FrameType::overdue) overdue = true;
    }
    if (!links_[rank].open()) throw loss(rank);
  }
  const bool complete =
      std::ranges::all_of(parts, [](const auto& part) { return part.has_value(); });
  if (overdue && !complete) throw lateness(parts);
  return complete;
}

std::string TcpBootstrap::follow(std::string_view mine) {
  Link& link = links_.front();
  link.send(FrameType::gather, mine);
  const Deadline deadline(limits_.timeout);
  for (bool asked = false;; sleep()) {
    while (std::optional<Frame> frame = link.receive()) {
      if (frame->type == FrameType::gather) return std::move(frame->payload);
      if (frame->type == FrameType::failure) throw read_error(frame->payload);
    }
    if (!link.open()) throw loss(0);
    if (deadline.elapsed() > limits_.timeout + kAnswerSeconds) {
      fail(SW_ERROR_TIMEOUT, "rank 0 (", leader_, ") did not answer within ", limits_.timeout,
           " s while the job was starting");
    }
    if (deadline.expired() && !std::exchange(asked, true)) link.send(FrameType::overdue, {});
  }
}

void TcpBootstrap::sleep() {
  limits_.check_cancel();
  std::vector<pollfd> interests;
  for (const Link& link : links_) {
    if (link.open()) interests.push_back(link.interest());
  }
  if (listener_) listener_->add_interests(interests);
  wait_for_any(interests, kPollInterval);
}

Error TcpBootstrap::loss(int rank) const {
  const Link::State state = links_[rank].state();
  return {SW_ERROR_PEER,
          cat("rank ", rank, " (", listener_ ? listener_->members()[rank] : leader_, ") ",
              state == Link::State::closed ? "exited or gave up" : fate_of(state),
              " while the job was starting")};
}

Error TcpBootstrap::lateness(const Parts& parts) const {
  std::string ranks;
  int missing = 0;
  for (int rank = 0; rank < size_; ++rank) {
    if (parts[rank]) continue;
    if (++missing <= kMaxRanksNamed) ranks += cat(missing > 1 ? ", " : "", "rank ", rank);
  }
  if (missing > kMaxRanksNamed) ranks += cat(" and ", missing - kMaxRanksNamed, " more");
  const std::string& refusal = listener_->last_refusal();
  return {SW_ERROR_TIMEOUT, cat(ranks, " did not join at ", listener_->address().text(), " within ",
                                limits_.timeout, " s", refusal.empty() ? "" : "; ", refusal)};
}

}  // namespace sw::net

namespace sw {

std::unique_ptr<Bootstrap> meet_at_address(const JobOptions& job) {
  const net::HostAndPort place = net::parse_address(job.address);
  require(!job.token.empty(),
          "a job with an address needs a token; set SHARDWIRE_TOKEN to the same ",
          "random text on every rank, such as that of `openssl rand -hex 16`");
  std::vector<net::Address> addresses = net::resolve(place);
  const net::Introduction self = net::introduce(job.rank, job.size, job.name);
  const net::Key key = net::key_from_token(job.token);
  if (job.rank != 0) {
    const net::ConnectOptions options{
        .addresses = std::move(addresses),
        .limits = job.limits,
        .advice = "check that rank 0 runs there, and that no firewall blocks the port"};
    return std::make_unique<net::TcpBootstrap>(options, self, key);
  }
  // Debian resolves a machine's own name to 127.0.1.1, which other machines can't reach.
  const net::Address& first = addresses.front();
  const bool misleading = first.is_loopback() && !net::is_literal(place.host);
  auto listener = std::make_shared<net::Listener>(misleading ? first.wildcard() : first, self,
                                                  [key](int) { return key; });
  return std::make_unique<net::TcpBootstrap>(std::move(listener), job.limits);
}

}  // namespace sw
