#include "comm/net/star.hpp"

#include <algorithm>

#include "comm/net/interfaces.hpp"
#include "comm/roster.hpp"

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

Star::Star(std::shared_ptr<Door> door, const Patience& patience)
    : patience_(patience),
      size_(static_cast<int>(door->members().size())),
      door_(std::move(door)),
      links_(size_) {
  exchange({});
  for (const Link& link : links_) {
    if (link.open()) remember_source(link.local_address());
  }
}

Star::Star(const Approach& approach, const Introduction& self, const Key& key)
    : patience_(approach.patience), size_(self.size) {
  Admission admission = enter(approach, self, key);
  remember_source(admission.link.local_address());
  host_ = std::move(admission.host);
  links_.push_back(std::move(admission.link));
  exchange({});
}

void Star::all_gather(const void* mine, void* all, std::size_t bytes) {
  const std::string gathered = exchange({static_cast<const char*>(mine), bytes});
  if (gathered.size() != bytes * size_) {
    fail(SW_ERROR_MISMATCH, "ranks disagree on how the job starts; check their settings");
  }
  std::ranges::copy(gathered, static_cast<char*>(all));
}

std::shared_ptr<Door> Star::door_of(const Bootstrap& bootstrap) {
  const auto* tcp = dynamic_cast<const Star*>(&bootstrap);
  return tcp != nullptr ? tcp->door_ : nullptr;
}

std::string Star::exchange(std::string_view mine) {
  if (!door_) return follow(mine);
  try {
    return lead(mine);
  } catch (const Error& error) {
    for (Link& link : links_) link.send(FrameType::failure, write_error(error));
    throw;
  }
}

std::string Star::lead(std::string_view mine) {
  const Deadline deadline(patience_.timeout);
  Parts parts(size_);
  parts[0] = mine;
  while (!collect(parts)) {
    if (deadline.expired()) throw lateness(parts);
    sleep();
  }
  std::string all;
  for (const std::optional<std::string>& part : parts) all += part.value_or("");

  // One at a time, or rank 0 would hold a copy for each rank.
  for (int rank = 1; rank < size_; ++rank) {
    Link& link = links_[rank];
    link.send(FrameType::gather, all);
    while (!link.flush()) {
      patience_.check_cancel();
      pollfd interest = link.interest();
      wait_for_any({&interest, 1}, kPollInterval);
    }
  }
  return all;
}

bool Star::collect(Parts& parts) {
  for (Door::Guest& guest : door_->serve()) links_[guest.rank] = std::move(guest.link);
  bool overdue = false;
  for (int rank = 1; rank < size_; ++rank) {
    if (door_->members()[rank].empty()) continue;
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

std::string Star::follow(std::string_view mine) {
  Link& link = links_.front();
  link.send(FrameType::gather, mine);
  const Deadline deadline(patience_.timeout);
  for (bool asked = false;; sleep()) {
    while (std::optional<Frame> frame = link.receive()) {
      if (frame->type == FrameType::gather) return std::move(frame->payload);
      if (frame->type == FrameType::failure) throw read_error(frame->payload);
    }
    if (!link.open()) throw loss(0);
    if (deadline.elapsed() > patience_.timeout + kAnswerSeconds) {
      fail(SW_ERROR_TIMEOUT, "rank 0 (", host_, ") did not answer within ", patience_.timeout,
           " s while the job was starting");
    }
    if (deadline.expired() && !std::exchange(asked, true)) link.send(FrameType::overdue, {});
  }
}

void Star::sleep() {
  patience_.check_cancel();
  std::vector<pollfd> interests;
  for (const Link& link : links_) {
    if (link.open()) interests.push_back(link.interest());
  }
  if (door_) door_->add_interests(interests);
  wait_for_any(interests, kPollInterval);
}

Error Star::loss(int rank) const {
  const Link::State state = links_[rank].state();
  return {SW_ERROR_PEER, cat("rank ", rank, " (", door_ ? door_->members()[rank] : host_, ") ",
                             state == Link::State::closed ? "exited or gave up" : fate_of(state),
                             " while the job was starting")};
}

Error Star::lateness(const Parts& parts) const {
  std::string ranks;
  int missing = 0;
  for (int rank = 0; rank < size_; ++rank) {
    if (parts[rank]) continue;
    if (++missing <= kMaxRanksNamed) ranks += cat(missing > 1 ? ", " : "", "rank ", rank);
  }
  if (missing > kMaxRanksNamed) ranks += cat(" and ", missing - kMaxRanksNamed, " more");
  const std::string& refusal = door_->last_refusal();
  return {SW_ERROR_TIMEOUT, cat(ranks, " did not join at ", door_->address().text(), " within ",
                                patience_.timeout, " s", refusal.empty() ? "" : "; ", refusal)};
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
    const net::Approach approach{
        .addresses = std::move(addresses),
        .patience = job.patience,
        .advice = "check that rank 0 runs there, and that no firewall blocks the port"};
    return std::make_unique<net::Star>(approach, self, key);
  }
  // Debian resolves a machine's own name to 127.0.1.1, which other machines can't reach.
  const net::Address& first = addresses.front();
  const bool misleading = first.is_loopback() && !net::is_literal(place.host);
  auto door = std::make_shared<net::Door>(misleading ? first.wildcard() : first, self,
                                          [key](int) { return key; });
  return std::make_unique<net::Star>(std::move(door), job.patience);
}

}  // namespace sw
