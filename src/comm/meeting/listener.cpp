#include "comm/meeting/listener.hpp"

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>

#include "base/log.hpp"
#include "comm/meeting/connector.hpp"

namespace sw::net {
namespace {

// Past this many beside the job's own ranks, the oldest pending connection is dropped. A real rank
// whose connection is dropped, for this or at the deadline, connects again.
constexpr std::size_t kMaxStrangers = 128;
constexpr int kAcceptsPerTurn = 32;
constexpr const char* kNoSibling =
    "two jobs have this name, and another process started rank 0; give each job its own name or "
    "MASTER_PORT";

// A port whose ranks have all joined stays open, to tell latecomers why they are refused. It is
// shut when the process makes its next communicator at the same address.
class IdleListeners {
 public:
  static IdleListeners& instance() {
    static IdleListeners idle;
    return idle;
  }

  void add(const std::shared_ptr<Socket>& listener) {
    const std::lock_guard lock(mutex_);
    std::erase_if(listeners_, [](const auto& entry) { return entry.second.expired(); });
    listeners_[Address::of(listener->get()).text()] = listener;
  }

  // Unlike close, shutdown frees the port while another thread polls it.
  void shut(const Address& address) {
    const std::lock_guard lock(mutex_);
    const auto entry = listeners_.extract(address.text());
    if (entry.empty()) return;
    if (const auto listener = entry.mapped().lock()) shutdown(listener->get(), SHUT_RDWR);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Socket>> listeners_;
};

}  // namespace

Listener::Listener(const Address& address, Introduction leader, std::function<Key(int)> key_of,
                   const WaitLimits& limits)
    : leader_(std::move(leader)),
      key_of_(std::move(key_of)),
      silence_(limits.silence),
      members_(leader_.size),
      siblings_(leader_.size),
      missing_(leader_.size) {
  IdleListeners::instance().shut(address);
  socket_ = std::make_shared<Socket>(listen_at(address));
  if (!*socket_ && address.is_local()) {
    warn_other_leader(address, leader_, key_of_(0), limits);
    fail(SW_ERROR_PEER, "another rank 0 is starting the job \"", leader_.job,
         "\" on this machine; give each job its own name or MASTER_PORT");
  }
  if (!*socket_) {
    fail(SW_ERROR_SYSTEM, "rank 0 can't listen at ", address.text(),
         ": another job or another rank 0 has it, so choose another port");
  }
  address_ = Address::of(socket_->get());
  admit(leader_);
}

void Listener::add_interests(std::vector<pollfd>& interests) const {
  if (listening_) interests.push_back({socket_->get(), POLLIN, 0});
  for (const PendingConnection& connection : pending_)
    interests.push_back(connection.link.interest());
}

void Listener::serve(std::span<Link> links) {
  for (PendingConnection& connection : pending_) {
    if (const std::optional<Frame> frame = connection.link.receive()) {
      answer(connection.link, connection.challenger, *frame, links);
      connection.link = {};
    }
  }
  std::erase_if(pending_, [](const PendingConnection& connection) {
    return !connection.link.open() || connection.deadline.expired();
  });
  accept_connections();
}

void Listener::release_name() {
  if (!address_.is_local()) return;
  listening_ = false;
  socket_.reset();
  pending_.clear();
}

void Listener::turn_away(double seconds) {
  // These have proved nothing, so they don't learn the job's size.
  const std::string reason =
      cat("rank ", leader_.rank, " has no file descriptors left; raise `ulimit -n`");
  std::ptrdiff_t untold = missing_ - std::ssize(pending_);
  for (PendingConnection& connection : pending_) connection.link.send(FrameType::refusal, reason);
  pending_.clear();
  for (const Deadline deadline(seconds); untold > 0 && !deadline.expired();) {
    pollfd interest{socket_->get(), POLLIN, 0};
    wait_for_any({&interest, 1}, kPollInterval);
    int error = 0;
    if (Socket socket = accept_from(*socket_, error)) {
      Link(std::move(socket)).send(FrameType::refusal, reason);
      --untold;
    } else if (error != EAGAIN) {
      return;
    }
  }
}

void Listener::accept_connections() {
  for (int turn = 0; listening_ && turn < kAcceptsPerTurn; ++turn) {
    int error = 0;
    if (Socket socket = accept_from(*socket_, error)) {
      if (pending_.size() >= kMaxStrangers + missing_) pending_.pop_front();
      PendingConnection& connection = pending_.emplace_back(PendingConnection{
          .link = Link(std::move(socket), silence_), .deadline = Deadline(kHandshakeSeconds)});
      connection.link.send(FrameType::challenge, connection.challenger.challenge());
      continue;
    }
    const bool exhausted = error == EMFILE || error == ENFILE;
    // Dropping a connection helps only if that leaves enough descriptors for the missing ranks.
    if (exhausted && std::ssize(pending_) > missing_) {
      pending_.pop_front();
    } else if (exhausted && !complete()) {
      exhausted_ = true;
      fail(SW_ERROR_SYSTEM, "rank ", leader_.rank, " has no file descriptors left for ",
           leader_.size, " ranks; raise `ulimit -n`");
    } else if (exhausted || error == EINVAL) {
      listening_ = false;
    }
    return;
  }
}

void Listener::answer(Link& link, const Challenger& challenger, const Frame& frame,
                      std::span<Link> links) {
  if (frame.type != FrameType::join) return;
  const bool local = address_.is_local();
  std::optional<Challenger::Verdict> verdict;
  try {
    verdict = challenger.judge(frame.payload, leader_, key_of_,
                               [&](int rank) { return local ? "" : members_[rank]; });
  } catch (const Error& error) {
    log_debug("dropped a connection to ", place(), ": ", error.what());
    return;
  }
  const Introduction& joiner = verdict->joiner;
  if (!local && complete() && std::ranges::find(members_, joiner.who) != members_.end()) {
    // A member that connects again is making its next communicator, ahead of rank 0.
    link.send(FrameType::later, {});
  } else if (verdict->type == FrameType::refusal) {
    link.send(FrameType::refusal, verdict->payload);
    note_refusal(joiner.rank, joiner.who, verdict->payload);
  } else if (!local || belongs_here(joiner, link, links)) {
    link.send(FrameType::welcome, verdict->payload);
    link.trust();
    links[joiner.rank] = std::move(link);
    admit(joiner);
  }
}

// Two jobs on one machine may share a name, and need no token. A rank that comes twice gives them
// away, and from then on only a rank's parent tells whose it is. Refuses the other job's ranks.
bool Listener::belongs_here(const Introduction& joiner, Link& link, std::span<Link> links) {
  const bool sibling = joiner.parent == leader_.parent;
  if (!members_[joiner.rank].empty()) {
    if (sibling == siblings_[joiner.rank]) {
      // Nothing tells which of the two belongs here, so going on could mix two jobs.
      const std::string twice = cat("rank ", joiner.rank, " joined the job \"", leader_.job,
                                    "\" twice; give each job its own name or MASTER_PORT");
      link.send(FrameType::refusal, twice);
      throw Error(SW_ERROR_MISMATCH, twice);
    }
    contested_ = true;
    for (int rank = 1; rank < leader_.size; ++rank) {
      if (members_[rank].empty() || siblings_[rank]) continue;
      note_refusal(rank, std::exchange(members_[rank], {}), kNoSibling);
      links[rank].send(FrameType::failure, write_failure({SW_ERROR_MISMATCH, last_refusal_}));
      links[rank] = {};
      ++missing_;
    }
  }
  if (sibling || !contested_) return true;
  link.send(FrameType::refusal, kNoSibling);
  note_refusal(joiner.rank, joiner.who, kNoSibling);
  return false;
}

void Listener::admit(const Introduction& joiner) {
  members_[joiner.rank] = joiner.who.empty() ? "unnamed" : joiner.who;
  siblings_[joiner.rank] = joiner.parent == leader_.parent;
  if (--missing_ == 0 && !address_.is_local()) IdleListeners::instance().add(socket_);
}

void Listener::note_refusal(int rank, const std::string& who, std::string_view reason) {
  last_refusal_ = cat("rank ", rank, " (", who, ") was refused at ", place(), ": ", reason);
  log_warn(last_refusal_);
}

}  // namespace sw::net
