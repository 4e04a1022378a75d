#include "comm/transports/transport.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "comm/meeting/interfaces.hpp"
#include "comm/meeting/star_bootstrap.hpp"
#include "comm/transports/ucx/algorithms.hpp"
#include "comm/transports/ucx/messages.hpp"

namespace sw::ucx {
namespace {

// All ranks are known to be running when they link up, so a long wait means a blocked port.
constexpr double kLinkUpSeconds = 30;
// How long a rank that leaves waits for peers to take what it has sent them.
constexpr double kFlushSeconds = 2;

// What a rank tells the others about itself.
struct EndpointInfo {
  std::string failure;  // Why it can't take part, if it can't.
  net::Key public_key{};
  std::string worker_address;
  std::string listener_address;  // Only rank 0's.
  net::ProcEntry process;
};

std::vector<EndpointInfo> gather_endpoints(Bootstrap& bootstrap, const Roster& roster,
                                           const EndpointInfo& mine) {
  net::FieldWriter written;
  written.text(mine.failure).text(std::string(mine.public_key.begin(), mine.public_key.end()));
  written.text(mine.worker_address).text(mine.listener_address);
  written.number(mine.process.mount).number(mine.process.pid);

  std::vector<EndpointInfo> endpoints;
  for (const std::string& text : gather_texts(bootstrap, roster.size(), written.bytes())) {
    net::FieldReader fields(text);
    if (const std::string_view failure = fields.text(); !failure.empty()) {
      const Error error = net::read_error(failure);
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

class UcxTransport final : public HostTransport {
 public:
  UcxTransport(const TransportContext& context, Bootstrap& bootstrap)
      : health_(context.health),
        device_(context.device),
        bruck_(health_.roster().size()),
        chunked_(health_.roster().size()) {
    const Roster& roster = health_.roster();
    const net::Introduction self = net::introduce(roster.rank, roster.size(), {});
    const net::KeyPair keys;
    std::vector<EndpointInfo> endpoints;
    const auto key_of = [&](int rank) {
      return keys.shared_with(endpoints[rank < roster.size() ? rank : 0].public_key);
    };

    EndpointInfo mine{{}, keys.public_key(), {}, {}, net::ProcEntry::self()};
    std::shared_ptr<net::Listener> listener;
    try {
      const net::Interface interface =
          net::choose_interface(context.settings.interface, roster.local_size() == roster.size());
      mine.worker_address = worker_.emplace(roster.rank, interface.name).address();
      log_info("rank ", roster.rank, " uses UCX ", library().ucp_get_version_string(), " on ",
               interface.name, " (", interface.address, ")");
      if (roster.rank == 0) {
        listener =
            std::make_shared<net::Listener>(net::resolve({interface.address, 0})[0], self, key_of);
        mine.listener_address = listener->address().text();
      }
    } catch (const Error& error) {
      mine.failure = net::write_error(error);
    }
    endpoints = gather_endpoints(bootstrap, roster, mine);

    const WaitLimits limits{std::min(health_.limits().timeout, kLinkUpSeconds),
                            health_.limits().cancel};
    net::StarBootstrap tcp =
        listener
            ? net::StarBootstrap(std::move(listener), limits)
            : net::StarBootstrap(
                  {.addresses = net::resolve(net::parse_address(endpoints[0].listener_address)),
                   .limits = limits,
                   .known_to_listen = true,
                   .advice = "if it is running, set SHARDWIRE_INTERFACE there to one that "
                             "all machines reach, with no firewall on it"},
                  self, key_of(0));

    std::vector<std::string> addresses;
    std::vector<net::ProcEntry> processes;
    for (EndpointInfo& endpoint : endpoints) {
      addresses.push_back(std::move(endpoint.worker_address));
      processes.push_back(endpoint.process);
    }
    liveness_.emplace(health_, tcp.take_links(), net::StarBootstrap::listener_of(bootstrap),
                      net::choose_neighbour(roster, processes));
    worker_->start(std::move(addresses));
  }

  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  ~UcxTransport() override {
    const auto lock = worker_->lock();
    if (!health_.poisoned()) worker_->flush(kFlushSeconds);
  }

  [[nodiscard]] const char* name() const override { return "ucx"; }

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
    Messages running(session, messages);  // UCX may write into it until the worker is closed.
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
  BruckAllGather bruck_;
  ChunkedCollectives chunked_;
  std::optional<Worker> worker_;
  std::optional<net::Liveness> liveness_;  // Last, so that its goodbye precedes the worker's end.
};

}  // namespace
}  // namespace sw::ucx

namespace sw {

std::unique_ptr<HostTransport> make_ucx_transport(const TransportContext& context,
                                                  Bootstrap& bootstrap) {
  return std::make_unique<ucx::UcxTransport>(context, bootstrap);
}

}  // namespace sw
