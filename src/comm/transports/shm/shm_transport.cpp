// The transport of ranks on one machine.
#include "comm/transports/shm/exchange.hpp"
#include "comm/transports/shm/pipes.hpp"
#include "comm/transports/transport.hpp"

namespace sw {
namespace shm {
namespace {

class Transport final : public HostTransport {
 public:
  Transport(const TransportContext& context, Bootstrap& bootstrap) : health_(context.health) {
    const Roster& roster = health_.roster();
    const int size = roster.size();
    const std::size_t control_bytes = ControlBlock::bytes_for(size);
    Descriptor file = local::share_file(bootstrap, roster.rank, size, health_.limits(),
                                        [&] { return Arena::make_file(size, control_bytes); });
    std::shared_ptr<const Arena> arena;
    agree_on(bootstrap, size, [&] {
      arena = std::make_shared<const Arena>(std::move(file), size, control_bytes);
      heap_ = std::make_shared<Heap>(arena, roster.rank);
      control_ = std::make_unique<ControlBlock>(*arena, roster.rank, size);
      presence_ = std::make_unique<Presence>(*control_, health_);
    });
    const ProcessReader reader(roster, bootstrap, size > 1 && context.settings.single_copy);
    waiter_ = std::make_unique<Waiter>(*control_, *presence_, health_);
    memory_ = std::make_unique<PeerMemory>(arena, *heap_, reader, *waiter_,
                                           context.device.workers(), size);
    rounds_ = std::make_unique<Rounds>(*control_, *waiter_, roster);
    exchange_ = std::make_unique<Exchange>(*rounds_, *memory_, roster);
    pipes_ = std::make_unique<Pipes>(*control_, *waiter_, *memory_, roster);
  }

  [[nodiscard]] const char* name() const override { return "shm"; }

  std::optional<Precedence> run(const Call& call) override { return exchange_->run(call); }
  void run_messages(std::span<const SignedMessage> messages, bool background) override {
    pipes_->run(messages, background);
  }

  void announce_refusal(const Signature& refusal) noexcept override {
    refusal.is_message() ? pipes_->announce_refusal(refusal) : presence_->announce_refusal(refusal);
  }
  void spread(const Error& error) noexcept override { presence_->spread(error); }

  void probe() noexcept override {
    presence_->adopt_failure();
    for (int rank = 0; rank < health_.roster().size() && !health_.poisoned(); ++rank) {
      if (presence_->fate_of(rank) == Fate::died) {
        presence_->adopt_failure();  // The rank may have reported an error before it died.
        health_.poison(health_.peer_error(rank, "exited", nullptr));
      }
    }
  }

  Buffer allocate(std::size_t bytes) override {
    // With no peer to read it, private memory is better: it gets huge pages more readily.
    return health_.roster().size() == 1 ? Buffer() : heap_->allocate(bytes);
  }

  [[nodiscard]] Counters counters() const override {
    return {counter("shm_rounds", rounds_->count()), counter("shm_sleeps", waiter_->sleeps()),
            counter("shm_bytes_staged", memory_->staged_bytes())};
  }

 private:
  Health& health_;
  std::shared_ptr<Heap> heap_;
  std::unique_ptr<ControlBlock> control_;
  std::unique_ptr<Presence> presence_;
  std::unique_ptr<Waiter> waiter_;
  std::unique_ptr<PeerMemory> memory_;
  std::unique_ptr<Rounds> rounds_;
  std::unique_ptr<Exchange> exchange_;
  std::unique_ptr<Pipes> pipes_;
};

}  // namespace
}  // namespace shm

std::unique_ptr<HostTransport> make_shm_transport(const TransportContext& context,
                                                  Bootstrap& bootstrap) {
  return std::make_unique<shm::Transport>(context, bootstrap);
}

}  // namespace sw
