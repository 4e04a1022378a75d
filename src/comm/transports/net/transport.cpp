#include "comm/transports/transport.hpp"

#include <algorithm>

#include "base/config.hpp"
#include "base/log.hpp"
#include "comm/meeting/interfaces.hpp"
#include "comm/meeting/star_bootstrap.hpp"
#include "comm/transports/net/algorithms.hpp"
#include "comm/transports/net/messages.hpp"
#include "comm/transports/net/two_level_wire.hpp"
#include "comm/transports/ucx/availability.hpp"

namespace sw::net {
namespace {

// All ranks are known to be running when they link up, so a long wait means a blocked port.
constexpr double kLinkUpSeconds = 30;
// How long a rank that leaves waits for peers to take what it has sent them.
constexpr double kFlushSeconds = 2;

// What a rank tells the others about itself.
struct EndpointInfo {
  std::string failure;  // Why it can't take part, if it can't.
  Key public_key{};
  std::string worker_address;
  std::string listener_address;  // Only rank 0's.
  ProcEntry process;
};

std::vector<EndpointInfo> gather_endpoints(Bootstrap& bootstrap, const Roster& roster,
                                           const EndpointInfo& mine) {
  FieldWriter written;
  written.text(mine.failure).text(std::string(mine.public_key.begin(), mine.public_key.end()));
  written.text(mine.worker_address).text(mine.listener_address);
  written.number(mine.process.mount).number(mine.process.pid);

  std::vector<EndpointInfo> endpoints;
  for (const std::string& text : gather_texts(bootstrap, roster.size(), written.bytes())) {
    FieldReader fields(text);
    if (const std::string_view failure = fields.text(); !failure.empty()) {
      const Error error = read_error(failure);
      fail(error.status(), roster.describe(static_cast<int>(endpoints.size())), ": ", error.what());
    }
    EndpointInfo& endpoint = endpoints.emplace_back();
    std::ranges::copy(fields.text().substr(0, endpoint.public_key.size()),
                      endpoint.public_key.begin());
    endpoint.worker_address = fields.text();
    endpoint.listener_address = fields.text();
    endpoint.process = {.mount = fields.number(), .pid = fields.number()};
  }
  return endpoints;
}

// Collective. Unasked, UCX carries a host job's data if every rank has it. A GPU job has only
// control messages here, which are not worth UCX's ports, threads and settings. Machines may have
// different builds, so one without UCX is asked too.
auto choose_wire(const TransportContext& context, Bootstrap& bootstrap) {
  const TransportChoice choice = context.settings.transport;
#ifdef SHARDWIRE_WITH_UCX
  const auto preferred = make_ucx_wire;
  const auto why_not = ucx::unavailable_reason;
#else
  const auto preferred = +[](const WireOptions&) -> std::unique_ptr<Wire> {
    fail(SW_ERROR_UNAVAILABLE, "SHARDWIRE_TRANSPORT=ucx needs UCX, which this build lacks; unset ",
         "it, or install libucx-dev and build again");
  };
  const auto why_not = [] { return std::string("Shardwire was built without UCX"); };
#endif
  if (choice == TransportChoice::ucx) return preferred;
  if (choice != TransportChoice::tcp && context.device.kind() == DeviceKind::host) {
    const std::vector<std::string> reasons =
        gather_texts(bootstrap, context.health.roster().size(), why_not());
    const auto lacking = std::ranges::find_if_not(reasons, &std::string::empty);
    if (lacking == reasons.end()) return preferred;
    log_info("the job uses TCP, because on rank ", lacking - reasons.begin(), " ", *lacking);
  }
  return make_tcp_wire;
}

// Collective. A job on one machine is here because it asked for the network.
std::unique_ptr<shm::Links> make_links(const TransportContext& context, Bootstrap& bootstrap) {
  const Roster& roster = context.health.roster();
  const int machines = std::ranges::max(roster.machine_numbers()) + 1;
  if (context.settings.transport == TransportChoice::ucx || machines == 1 ||
      machines == roster.size()) {
    return nullptr;
  }
  return std::make_unique<shm::Links>(context, bootstrap);
}

class NetworkTransport final : public HostTransport {
 public:
  NetworkTransport(const TransportContext& context, Bootstrap& bootstrap)
      : health_(context.health),
        device_(context.device),
        links_(make_links(context, bootstrap)),
        bruck_(health_.roster(), context.settings.sum_order),
        chunked_(health_.roster(), context.settings.sum_order) {
    const Roster& roster = health_.roster();
    const Introduction self = introduce(roster.rank, roster.size(), {});
    const auto make_wire = choose_wire(context, bootstrap);
    const auto key_of = [this](int rank) {
      return keys_.shared_with(public_keys_[rank < std::ssize(public_keys_) ? rank : 0]);
    };

    EndpointInfo mine{{}, keys_.public_key(), {}, {}, ProcEntry::self()};
    std::shared_ptr<Listener> listener;
    // The descriptors of the later steps are set aside now, while all ranks can hear of a shortage.
    std::list<Wakeup> set_aside;
    try {
      set_aside.resize(2);
      const Interface interface =
          choose_interface(context.settings.interface, roster.local_size() == roster.size());
      const WireOptions options{.self = self,
                                .interface = interface,
                                .interface_chosen = !context.settings.interface.empty(),
                                .limits = health_.limits(),
                                .key_of = key_of};
      std::unique_ptr<Wire> wire = make_wire(options);
      if (roster.local_size() < roster.size()) {
        wire = std::make_unique<TwoLevelWire>(roster, std::move(wire), links_.get(), crossed_);
      }
      mine.worker_address = worker_.emplace(std::move(wire)).address();
      if (roster.rank == 0) {
        listener = std::make_shared<Listener>(resolve({interface.address, 0})[0], self, key_of,
                                              health_.limits());
        mine.listener_address = listener->address().text();
      }
    } catch (const Error& error) {
      mine.failure = write_error(error);
    }
    std::vector<EndpointInfo> endpoints = gather_endpoints(bootstrap, roster, mine);
    for (const EndpointInfo& endpoint : endpoints) public_keys_.push_back(endpoint.public_key);

    WaitLimits limits = health_.limits();
    limits.timeout = std::min(limits.timeout, kLinkUpSeconds);
    set_aside.pop_back();
    StarBootstrap star =
        listener ? StarBootstrap(std::move(listener), limits)
                 : StarBootstrap(
                       {.addresses = resolve(parse_address(endpoints[0].listener_address)),
                        .limits = limits,
                        .known_to_listen = true,
                        .advice = "if it is running, set SHARDWIRE_INTERFACE there to one that "
                                  "all machines reach, with no firewall on it"},
                       self, key_of(0));

    std::vector<std::string> addresses;
    std::vector<ProcEntry> processes;
    for (EndpointInfo& endpoint : endpoints) {
      addresses.push_back(std::move(endpoint.worker_address));
      processes.push_back(endpoint.process);
    }
    set_aside.pop_back();
    liveness_.emplace(health_, star.take_links(), StarBootstrap::listener_of(bootstrap),
                      choose_neighbour(roster, processes));
    worker_->start(std::move(addresses));
  }

  NetworkTransport(const NetworkTransport&) = delete;
  NetworkTransport& operator=(const NetworkTransport&) = delete;
  ~NetworkTransport() override {
    const auto lock = worker_->lock();
    if (!health_.poisoned()) worker_->flush(kFlushSeconds);
  }

  [[nodiscard]] const char* name() const override { return worker_->name(); }

  std::optional<Precedence> run(const Call& call) override {
    Session session{*worker_, *liveness_, health_, spin_seconds_};
    close_on_failure([&] {
      Exchange exchange(session, call);
      if (!bruck_.run(exchange, device_.workers())) {
        for (const Collective& collective : call.group) {
          chunked_.run(exchange, device_.workers(),
                       lower(collective, exchange.rank(), exchange.size()));
        }
      }
      if (call.last_run) liveness_->end_call();
    });
    return bruck_.contest();
  }

  void run_messages(std::span<const SignedMessage> messages, bool /*background*/) override {
    Session session{*worker_, *liveness_, health_, spin_seconds_};
    Messages running(session, messages);  // The wire may write into it until it is closed.
    close_on_failure([&] { running.run(); });
  }

  void announce_refusal(const Signature& refusal) noexcept override {
    liveness_->announce_refusal(refusal);
  }

  void spread(const Error& error) noexcept override { liveness_->spread(error); }

  void probe() noexcept override {
    if (const auto death = liveness_->death()) {
      health_.poison(health_.peer_error(death->rank, fate_of(death->state), nullptr));
    }
  }

  Buffer allocate(std::size_t bytes) override {
    return links_ ? links_->allocate(bytes) : Buffer();
  }

  [[nodiscard]] std::uint64_t bytes_between_machines() const override { return crossed_; }
  [[nodiscard]] Counters counters() const override {
    return {counter("connections", worker_->connections()),
            counter("scratch_bytes", bruck_.scratch_bytes() + chunked_.scratch_bytes())};
  }

 private:
  template <class Work>
  void close_on_failure(const Work& work) {
    try {
      health_.check();  // Another thread may have closed the worker.
      work();
    } catch (...) {
      // Peers must hear the cause before they see the connections break.
      health_.poison(current_error());
      worker_->close();
      throw;
    }
  }

  Health& health_;
  Device& device_;
  const double spin_seconds_ = spin_seconds_for(health_.roster());
  const KeyPair keys_;
  std::vector<Key> public_keys_;  // By rank.
  std::unique_ptr<shm::Links> links_;
  std::atomic<std::uint64_t> crossed_{0};
  BruckAllGather bruck_;
  ChunkedCollectives chunked_;
  std::optional<Worker> worker_;
  std::optional<Liveness> liveness_;  // Last, so that its goodbye precedes the worker's end.
};

}  // namespace
}  // namespace sw::net

namespace sw {

std::unique_ptr<HostTransport> make_network_transport(const TransportContext& context,
                                                      Bootstrap& bootstrap) {
  return std::make_unique<net::NetworkTransport>(context, bootstrap);
}

}  // namespace sw
