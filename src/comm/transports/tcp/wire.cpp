// The wire that needs no library: each rank listens, and connects to those that it sends to.
#include "comm/transports/net/wire.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "base/log.hpp"
#include "comm/meeting/listener.hpp"
#include "comm/transports/tcp/incoming.hpp"
#include "comm/transports/tcp/outgoing.hpp"

namespace sw::tcp {
namespace {

constexpr std::size_t kStagingBytes = std::size_t{20} << 10;
constexpr int kEventsPerTurn = 64;
// How often connections that say nothing are checked for their age.
constexpr double kSweepSeconds = 1;
// A silent machine is for the links to rank 0 to name, so they get a head start.
constexpr double kHeadStartSeconds = 2;

net::WireOptions adapted(net::WireOptions options) {
  // The name is a part of each proof, so that a proof for rank 0's other port is none for this one.
  options.self.job = "data";
  options.limits.silence += kHeadStartSeconds;
  return options;
}

class TcpWire final : public net::Wire {
 public:
  explicit TcpWire(const net::WireOptions& options)
      : options_(adapted(options)),
        epoll_(epoll_create1(EPOLL_CLOEXEC)),
        admitted_(options.self.size),
        peers_(options.self.size),
        staging_(kStagingBytes) {
    if (!epoll_) fail_errno("can't make an epoll instance");
    listener_.emplace(net::resolve({options.interface.address, 0})[0], options_.self,
                      options_.key_of, options_.limits);
    watch_listener();
    log_info("rank ", options.self.rank, " uses TCP on ", options.interface.name, " (",
             listener_->address().text(), ")");
  }

  [[nodiscard]] const char* name() const override { return "tcp"; }
  [[nodiscard]] std::string address() const override { return listener_->address().text(); }
  void start(std::vector<std::string> addresses) override { addresses_ = std::move(addresses); }

  void send(net::Transfer& transfer, const void* data, std::size_t bytes) override {
    Peer& peer = peer_at(transfer.peer);
    if (!peer.outgoing) {
      peer.outgoing.emplace(net::resolve(net::parse_address(addresses_[transfer.peer]))[0],
                            transfer.peer, options_);
      ++connections_;
    }
    transfer.handle = peer.outgoing->send(transfer.phase, data, bytes);
    watch_outgoing(transfer.peer);
  }

  void receive(net::Transfer& transfer, void* data, std::size_t bytes) override {
    transfer.handle = peer_at(transfer.peer).incoming.receive(transfer.phase, data, bytes);
    watch_incoming(transfer.peer);
  }

  bool retire(const net::Transfer& transfer) override { return done(transfer); }

  // Either connection's end shows that the peer is gone, and the other may never have been made.
  [[nodiscard]] std::string fault_of(const net::Transfer& transfer) const override {
    if (done(transfer)) return {};
    const Peer& peer = *peers_[transfer.peer];
    if (peer.outgoing && !peer.outgoing->fault().empty()) return peer.outgoing->fault();
    return peer.incoming.fault();
  }

  bool progress() override {
    std::array<epoll_event, kEventsPerTurn> ready;  // NOLINT(*-member-init)
    const int count = epoll_wait(epoll_.get(), ready.data(), kEventsPerTurn, 0);
    bool knocked = listener_->has_pending() && next_sweep_.expired();
    // A closed socket is no progress. It is reported for as long as some child holds a copy.
    bool moved = false;
    for (int i = 0; i < count; ++i) {
      const auto rank = static_cast<int>(ready[i].data.u64 >> 8U);
      const auto role = static_cast<Role>(ready[i].data.u64);
      if (role == Role::listener) {
        knocked = true;
      } else if (role == Role::incoming && peers_[rank]->incoming.fault().empty()) {
        peers_[rank]->incoming.serve(staging_);
        watch_incoming(rank);
        moved = true;
      } else if (role == Role::outgoing && peers_[rank]->outgoing->fault().empty()) {
        peers_[rank]->outgoing->serve();
        watch_outgoing(rank);
        moved = true;
      }
    }
    if (knocked) serve_listener();
    return moved;
  }

  bool arm() override { return true; }
  [[nodiscard]] int events() const override { return epoll_.get(); }

  // The kernel goes on sending for a process that has ended, but not once its container has.
  void flush(double seconds) override {
    const auto drained = [](const std::unique_ptr<Peer>& peer) {
      return !peer || !peer->outgoing || peer->outgoing->drained();
    };
    for (const Deadline deadline(seconds);
         !std::ranges::all_of(peers_, drained) && !deadline.expired();) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  void close(std::span<const net::Transfer> /*unfinished*/) noexcept override {
    listener_.reset();
    admitted_.clear();
    peers_.clear();
  }

  [[nodiscard]] int connections() const override { return connections_; }

 private:
  enum class Role : std::uint8_t { listener, incoming, outgoing };

  // What epoll was last told about a socket. It forgets one that is closed.
  struct Watch {
    short events = 0;
    int attempt = 0;
  };
  struct Peer {
    Incoming incoming;
    std::optional<Outgoing> outgoing;
    Watch incoming_watch;
    Watch outgoing_watch;
  };

  Peer& peer_at(int rank) {
    if (!peers_[rank]) peers_[rank] = std::make_unique<Peer>();
    return *peers_[rank];
  }

  [[nodiscard]] bool done(const net::Transfer& transfer) const {
    const Peer& peer = *peers_[transfer.peer];
    return transfer.receiving ? peer.incoming.done(transfer.phase, transfer.handle)
                              : peer.outgoing->done(transfer.phase, transfer.handle);
  }

  void serve_listener() {
    next_sweep_ = Deadline(kSweepSeconds);
    listener_->serve(admitted_);
    for (int rank = 0; rank < std::ssize(admitted_); ++rank) {
      if (!admitted_[rank].open()) continue;
      peer_at(rank).incoming.open(admitted_[rank].release());
      watch_incoming(rank);
    }
    watch_listener();
  }

  void watch_listener() {
    std::vector<pollfd> interests;
    listener_->add_interests(interests);
    for (const pollfd& interest : interests) watch(interest, Role::listener, 0);
    // A listener may stop accepting and yet stay open, and readable.
    if (listening_ < 0) listening_ = interests.front().fd;
    if (interests.empty() || interests.front().fd != listening_) {
      epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, listening_, nullptr);
    }
  }

  void watch_incoming(int rank) {
    Peer& peer = *peers_[rank];
    update(peer.incoming_watch, peer.incoming.interest(), 0, Role::incoming, rank);
  }

  void watch_outgoing(int rank) {
    Peer& peer = *peers_[rank];
    update(peer.outgoing_watch, peer.outgoing->interest(), peer.outgoing->attempts(),
           Role::outgoing, rank);
  }

  void update(Watch& last, const pollfd& interest, int attempt, Role role, int rank) {
    if (interest.fd < 0 || (interest.events == last.events && attempt == last.attempt)) return;
    watch(interest, role, rank);
    last = {interest.events, attempt};
  }

  void watch(const pollfd& interest, Role role, int rank) {
    epoll_event event{};
    event.events = (interest.events & POLLOUT) != 0 ? EPOLLIN | EPOLLOUT : EPOLLIN;
    event.data.u64 = static_cast<std::uint64_t>(rank) << 8U | static_cast<std::uint8_t>(role);
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, interest.fd, &event) != 0 &&
        epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, interest.fd, &event) != 0) {
      fail_errno("can't watch a connection");
    }
  }

  const net::WireOptions options_;
  Descriptor epoll_;
  std::optional<net::Listener> listener_;
  int listening_ = -1;  // Its socket.
  Deadline next_sweep_{kSweepSeconds};
  std::vector<net::Link> admitted_;           // By rank: where the listener puts connections.
  std::vector<std::string> addresses_;        // By rank.
  std::vector<std::unique_ptr<Peer>> peers_;  // By rank, for those that this rank deals with.
  std::vector<std::byte> staging_;
  std::atomic<int> connections_{0};
};

}  // namespace
}  // namespace sw::tcp

namespace sw::net {

std::unique_ptr<Wire> make_tcp_wire(const WireOptions& options) {
  return std::make_unique<tcp::TcpWire>(options);
}

}  // namespace sw::net
