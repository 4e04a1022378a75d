#include "comm/meeting/connector.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

namespace sw::net {
namespace {

// One attempt to connect to rank 0 and be admitted. run() returns nothing if another attempt may do
// better, and obstacle() then says what stopped this one.
class ConnectAttempt {
 public:
  ConnectAttempt(const Address& address, const Introduction& self, const Key& key, double silence)
      : where_(place_of(address, self.job)),
        self_(self),
        key_(key),
        link_(Link::to(address, silence)) {}

  std::optional<Admission> run(const Deadline& deadline, const std::function<void()>& meanwhile) {
    while (link_.open() && !deadline.expired()) {
      meanwhile();
      pollfd interest = link_.interest();
      wait_for_any({&interest, 1}, kPollInterval);
      while (std::optional<Frame> frame = link_.receive()) {
        if (std::optional<Admission> admission = handle(*frame)) return admission;
      }
    }
    if (link_.state() == Link::State::garbled) fail_foreign();
    return std::nullopt;
  }

  [[nodiscard]] bool connected() const { return link_.open(); }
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

// Many ranks share a name server, so they ask it ever more rarely.
double next_lookup(double last) { return last + std::clamp(last / 2, 0.1, 5.0); }

// A name may still lead to where rank 0 ran before it was restarted, so it is looked up again.
class LeaderLookup {
 public:
  explicit LeaderLookup(const ConnectOptions& options)
      : name_(options.name), addresses_(options.addresses) {}

  const std::vector<Address>& addresses_after(double seconds) {
    if (!name_ || seconds < next_lookup(looked_up_)) return addresses_;
    looked_up_ = seconds;
    std::string ignored;
    if (auto found = try_resolve(*name_, ignored); !found.empty()) addresses_ = std::move(found);
    return addresses_;
  }

 private:
  std::optional<HostAndPort> name_;
  std::vector<Address> addresses_;
  double looked_up_ = 0;
};

}  // namespace

std::vector<Address> await_name(const HostAndPort& name, int rank, const WaitLimits& limits) {
  constexpr const char* kAdvice = "if it never will, correct SHARDWIRE_ADDR";
  const Deadline deadline(limits.timeout);
  WaitNotice notice(rank, limits);
  std::string reason;
  for (double next = 0;; std::this_thread::sleep_for(kPollInterval)) {
    limits.check_cancel();
    if (deadline.elapsed() >= next || deadline.expired()) {
      if (auto found = try_resolve(name, reason); !found.empty()) return found;
      next = next_lookup(deadline.elapsed());
    }
    if (notice.due(deadline)) {
      notice.give(cat("rank 0's name \"", name.host, "\" to resolve (", reason, ")"), kAdvice);
    }
    if (deadline.expired()) {
      fail(SW_ERROR_TIMEOUT, "rank ", rank, " can't resolve the host \"", name.host, "\" within ",
           limits.timeout, " s (", reason, "); ", kAdvice);
    }
  }
}

Admission connect_to_leader(const ConnectOptions& options, const Introduction& self,
                            const Key& key) {
  const Deadline deadline(options.limits.timeout);
  std::string obstacle;
  bool seen = false;
  WaitNotice notice(self.rank, options.limits);
  LeaderLookup leader(options);
  for (std::chrono::milliseconds pause{1};; pause = std::min(2 * pause, kPollInterval)) {
    for (const Address& address : leader.addresses_after(deadline.elapsed())) {
      ConnectAttempt attempt(address, self, key, options.limits.silence);
      const auto meanwhile = [&] {
        options.limits.check_cancel();
        if (!notice.due(deadline)) return;
        notice.give(cat("rank 0 (", obstacle.empty() ? attempt.obstacle() : obstacle, ")"),
                    options.advice);
      };
      // Unlike a port, a Unix socket is never shut and opened again for the rank that waits at it.
      if (seen && attempt.port_refused()) {
        fail(SW_ERROR_PEER, "rank 0 exited or gave up while the job was starting");
      }
      seen = seen || (address.is_local() && attempt.connected());
      if (std::optional<Admission> admission = attempt.run(deadline, meanwhile)) {
        return std::move(*admission);
      }
      // An attempt that the deadline cut short says less than the one before it.
      if (obstacle.empty() || !deadline.expired()) obstacle = attempt.obstacle();
      meanwhile();
      const bool gone = options.known_to_listen && attempt.port_refused();
      if (gone || deadline.expired()) {
        fail(gone ? SW_ERROR_PEER : SW_ERROR_TIMEOUT, "rank ", self.rank, " could not reach rank 0",
             gone ? "" : cat(" within ", options.limits.timeout, " s"), " (", obstacle, "); ",
             options.advice);
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

void warn_other_leader(const Address& address, const Introduction& self, const Key& key,
                       const WaitLimits& limits) {
  try {
    const Deadline deadline(std::min(limits.timeout, kHandshakeSeconds));
    ConnectAttempt(address, self, key, limits.silence).run(deadline, [&] {
      limits.check_cancel();
    });
  } catch (const Error& error) {
    if (error.status() != SW_ERROR_MISMATCH) throw;  // A second rank 0 is always refused.
  }
}

}  // namespace sw::net
