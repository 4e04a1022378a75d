#include "comm/meeting/listener.hpp"

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/log.hpp"

namespace sw::net {
namespace {

// Past this many beside the job's own ranks, the oldest pending connection is dropped. A real rank
// whose connection is dropped, for this or at the deadline, connects again.
constexpr std::size_t kMaxStrangers = 128;
constexpr double kHandshakeSeconds = 10;
constexpr int kAcceptsPerTurn = 32;

// A listener whose ranks have all joined stays open, to tell latecomers why they are refused. It is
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

Socket listen_at(const Address& address) {
  IdleListeners::instance().shut(address);
  Socket listener(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int yes = 1;
  if (listener && setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
      bind(listener.get(), address.data(), address.size()) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  const int error = errno;
  const char* advice = "";
  if (error == EADDRINUSE)
    advice = "; another job or another rank 0 has it, so choose another port";
  if (error == EADDRNOTAVAIL) advice = "; SHARDWIRE_ADDR must name the machine that runs rank 0";
  fail(SW_ERROR_SYSTEM, "rank 0 can't listen at ", address.text(), ": ",
       std::generic_category().message(error), advice);
}

// One attempt to connect to rank 0 and be admitted. run() returns nothing if another attempt may do
// better, and obstacle() then says what stopped this one.
class ConnectAttempt {
 public:
  ConnectAttempt(const Address& address, const Introduction& self, const Key& key)
      : where_(address.text()), self_(self), key_(key), link_(Link::to(address)) {}

  std::optional<Admission> run(const WaitLimits& limits, const Deadline& deadline) {
    while (link_.open() && !deadline.expired()) {
      limits.check_cancel();
      pollfd interest = link_.interest();
      wait_for_any({&interest, 1}, kPollInterval);
      while (std::optional<Frame> frame = link_.receive()) {
        if (std::optional<Admission> admission = handle(*frame)) return admission;
      }
    }
    if (link_.state() == Link::State::garbled) fail_foreign();
    return std::nullopt;
  }

  [[nodiscard]] bool port_refused() const { return link_.error() == ECONNREFUSED; }

  [[nodiscard]] std::string obstacle() const {
    if (link_.error() != 0)
      return cat(where_, ": ", std::generic_category().message(link_.error()));
    return cat(where_, link_.open() ? ": no answer" : ": not ready for this rank");
  }

 private:
  std::optional<Admission> handle(const Frame& frame) {
    if (frame.type == FrameType::challenge && !responder_) {
      link_.send(FrameType::join, responder_.emplace(frame.payload, self_, key_).join());
    } else if (frame.type == FrameType::welcome && responder_) {
      std::string leader = responder_->accept(frame.payload);
      link_.trust();
      return Admission{std::move(link_), std::move(leader)};
    } else if (frame.type == FrameType::refusal) {
      fail(SW_ERROR_MISMATCH, "rank 0 at ", where_, " refused rank ", self_.rank, ": ",
           printable(frame.payload));
    } else if (frame.type == FrameType::later) {
      link_.close();
    } else {
      fail_foreign();
    }
    return std::nullopt;
  }

  [[noreturn]] void fail_foreign() const {
    fail(SW_ERROR_PEER, "what listens at ", where_, " is not Shardwire; choose another port");
  }

  std::string where_;
  const Introduction& self_;
  const Key& key_;
  Link link_;
  std::optional<Responder> responder_;
};

}  // namespace

Listener::Listener(const Address& address, Introduction leader, std::function<Key(int)> key_of)
    : leader_(std::move(leader)),
      key_of_(std::move(key_of)),
      socket_(std::make_shared<Socket>(listen_at(address))),
      members_(leader_.size),
      missing_(leader_.size) {
  admit(leader_);
}

void Listener::add_interests(std::vector<pollfd>& interests) const {
  if (listening_) interests.push_back({socket_->get(), POLLIN, 0});
  for (const PendingConnection& connection : pending_)
    interests.push_back(connection.link.interest());
}

std::vector<Listener::AdmittedRank> Listener::serve() {
  std::vector<AdmittedRank> admitted;
  for (PendingConnection& connection : pending_) {
    if (const std::optional<Frame> frame = connection.link.receive()) {
      answer(connection, *frame, admitted);
      connection.link = {};
    }
  }
  std::erase_if(pending_, [](const PendingConnection& connection) {
    return !connection.link.open() || connection.deadline.expired();
  });
  accept_connections();
  return admitted;
}

void Listener::accept_connections() {
  for (int turn = 0; listening_ && turn < kAcceptsPerTurn; ++turn) {
    Socket socket(accept4(socket_->get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      if (pending_.size() >= kMaxStrangers + missing_) pending_.pop_front();
      PendingConnection& connection = pending_.emplace_back(PendingConnection{
          .link = Link(std::move(socket)), .deadline = Deadline(kHandshakeSeconds)});
      connection.link.send(FrameType::challenge, connection.challenger.challenge());
      continue;
    }
    const bool exhausted = errno == EMFILE || errno == ENFILE;
    if (exhausted && !pending_.empty()) {
      pending_.pop_front();
    } else if (exhausted && !complete()) {
      fail(SW_ERROR_SYSTEM, "rank 0 has no file descriptors left for ", leader_.size,
           " ranks; raise `ulimit -n`");
    } else if (exhausted || errno == EINVAL) {
      listening_ = false;
    }
    return;
  }
}

void Listener::answer(PendingConnection& connection, const Frame& frame,
                      std::vector<AdmittedRank>& admitted) {
  if (frame.type != FrameType::join) return;
  std::optional<Challenger::Verdict> verdict;
  try {
    verdict = connection.challenger.judge(frame.payload, leader_, key_of_,
                                          [&](int rank) { return members_[rank]; });
  } catch (const Error& error) {
    log_debug("dropped a connection to the rendezvous port: ", error.what());
    return;
  }
  const Introduction& joiner = verdict->joiner;
  // A member that connects again is making its next communicator, ahead of rank 0.
  if (complete() && std::ranges::find(members_, joiner.who) != members_.end()) {
    connection.link.send(FrameType::later, {});
    return;
  }
  connection.link.send(verdict->type, verdict->payload);
  if (verdict->type == FrameType::welcome) {
    connection.link.trust();
    admitted.push_back({joiner.rank, std::move(connection.link)});
    admit(joiner);
  } else {
    last_refusal_ =
        cat("rank ", joiner.rank, " (", joiner.who, ") was refused: ", verdict->payload);
    log_warn(last_refusal_);
  }
}

void Listener::admit(const Introduction& joiner) {
  members_[joiner.rank] = joiner.who.empty() ? "unnamed" : joiner.who;
  if (--missing_ == 0) IdleListeners::instance().add(socket_);
}

Admission connect_to_leader(const ConnectOptions& options, const Introduction& self,
                            const Key& key) {
  const Deadline deadline(options.limits.timeout);
  std::string obstacle;
  for (std::chrono::milliseconds pause{1};; pause = std::min(2 * pause, kPollInterval)) {
    for (const Address& address : options.addresses) {
      ConnectAttempt attempt(address, self, key);
      if (std::optional<Admission> admission = attempt.run(options.limits, deadline)) {
        return std::move(*admission);
      }
      // An attempt that the deadline cut short says less than the one before it.
      if (obstacle.empty() || !deadline.expired()) obstacle = attempt.obstacle();
      const bool gone = options.known_to_listen && attempt.port_refused();
      if (gone || deadline.expired()) {
        fail(gone ? SW_ERROR_PEER : SW_ERROR_TIMEOUT, "rank ", self.rank, " could not reach rank 0",
             gone ? "" : cat(" within ", options.limits.timeout, " s"), " (", obstacle, "); ",
             options.advice);
      }
    }
    options.limits.check_cancel();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace sw::net
