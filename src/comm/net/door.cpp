#include "comm/net/door.hpp"

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/log.hpp"

namespace sw::net {
namespace {

// Past this many beside the job's own ranks, the oldest visitor is dropped. A real rank that this
// or the deadline hits simply knocks again.
constexpr std::size_t kMaxStrangers = 128;
constexpr double kVisitSeconds = 10;
constexpr int kAcceptsPerTurn = 32;

// Doors whose ranks have all joined stay open, to refuse latecomers in words. They give way when
// the process makes its next communicator at the same address.
class IdleDoors {
 public:
  static IdleDoors& instance() {
    static IdleDoors doors;
    return doors;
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
  IdleDoors::instance().shut(address);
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

// One connection's attempt. Returns nothing, with the `obstacle`, if another may do better.
class Knock {
 public:
  Knock(const Address& address, const Introduction& self, const Key& key)
      : where_(address.text()), self_(self), key_(key), link_(Link::to(address)) {}

  std::optional<Admission> run(const Patience& patience, const Deadline& deadline) {
    while (link_.open() && !deadline.expired()) {
      patience.check_cancel();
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
      std::string host = responder_->accept(frame.payload);
      link_.trust();
      return Admission{std::move(link_), std::move(host)};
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

Door::Door(const Address& address, Introduction host, std::function<Key(int)> key_of)
    : host_(std::move(host)),
      key_of_(std::move(key_of)),
      listener_(std::make_shared<Socket>(listen_at(address))),
      members_(host_.size),
      missing_(host_.size) {
  admit(host_);
}

void Door::add_interests(std::vector<pollfd>& interests) const {
  if (listening_) interests.push_back({listener_->get(), POLLIN, 0});
  for (const Visitor& visitor : visitors_) interests.push_back(visitor.link.interest());
}

std::vector<Door::Guest> Door::serve() {
  std::vector<Guest> admitted;
  for (Visitor& visitor : visitors_) {
    if (const std::optional<Frame> frame = visitor.link.receive()) {
      answer(visitor, *frame, admitted);
      visitor.link = {};
    }
  }
  std::erase_if(visitors_, [](const Visitor& visitor) {
    return !visitor.link.open() || visitor.deadline.expired();
  });
  accept_visitors();
  return admitted;
}

void Door::accept_visitors() {
  for (int turn = 0; listening_ && turn < kAcceptsPerTurn; ++turn) {
    Socket socket(accept4(listener_->get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      if (visitors_.size() >= kMaxStrangers + missing_) visitors_.pop_front();
      Visitor& visitor = visitors_.emplace_back(
          Visitor{.link = Link(std::move(socket)), .deadline = Deadline(kVisitSeconds)});
      visitor.link.send(FrameType::challenge, visitor.challenger.challenge());
      continue;
    }
    const bool exhausted = errno == EMFILE || errno == ENFILE;
    if (exhausted && !visitors_.empty()) {
      visitors_.pop_front();
    } else if (exhausted && !complete()) {
      fail(SW_ERROR_SYSTEM, "rank 0 has no file descriptors left for ", host_.size,
           " ranks; raise `ulimit -n`");
    } else if (exhausted || errno == EINVAL) {
      listening_ = false;
    }
    return;
  }
}

void Door::answer(Visitor& visitor, const Frame& frame, std::vector<Guest>& admitted) {
  if (frame.type != FrameType::join) return;
  std::optional<Challenger::Verdict> verdict;
  try {
    verdict = visitor.challenger.judge(frame.payload, host_, key_of_,
                                       [&](int rank) { return members_[rank]; });
  } catch (const Error& error) {
    log_debug("dropped a connection to the rendezvous port: ", error.what());
    return;
  }
  const Introduction& guest = verdict->guest;
  // A member that knocks again is making its next communicator, and rank 0 has yet to.
  if (complete() && std::ranges::find(members_, guest.who) != members_.end()) {
    visitor.link.send(FrameType::later, {});
    return;
  }
  visitor.link.send(verdict->type, verdict->payload);
  if (verdict->type == FrameType::welcome) {
    visitor.link.trust();
    admitted.push_back({guest.rank, std::move(visitor.link)});
    admit(guest);
  } else {
    last_refusal_ = cat("rank ", guest.rank, " (", guest.who, ") was refused: ", verdict->payload);
    log_warn(last_refusal_);
  }
}

void Door::admit(const Introduction& guest) {
  members_[guest.rank] = guest.who.empty() ? "unnamed" : guest.who;
  if (--missing_ == 0) IdleDoors::instance().add(listener_);
}

Admission enter(const Approach& approach, const Introduction& self, const Key& key) {
  const Deadline deadline(approach.patience.timeout);
  std::string obstacle;
  for (std::chrono::milliseconds pause{1};; pause = std::min(2 * pause, kPollInterval)) {
    for (const Address& address : approach.addresses) {
      Knock knock(address, self, key);
      if (std::optional<Admission> admission = knock.run(approach.patience, deadline)) {
        return std::move(*admission);
      }
      // An attempt that the deadline cut short says less than the one before it.
      if (obstacle.empty() || !deadline.expired()) obstacle = knock.obstacle();
      const bool gone = approach.door_is_open && knock.port_refused();
      if (gone || deadline.expired()) {
        fail(gone ? SW_ERROR_PEER : SW_ERROR_TIMEOUT, "rank ", self.rank, " could not reach rank 0",
             gone ? "" : cat(" within ", approach.patience.timeout, " s"), " (", obstacle, "); ",
             approach.advice);
      }
    }
    approach.patience.check_cancel();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace sw::net
