#pragma once

#include <atomic>

#include "comm/transports/shm/links.hpp"

namespace sw::net {

// The wire of a job on several machines: shared memory to this machine's ranks, and a network's
// wire to the others. It goes by that wire's name, and counts what leaves the machine.
class TwoLevelWire final : public Wire {
 public:
  // Without `links`, the network reaches this machine's ranks too.
  TwoLevelWire(const Roster& roster, std::unique_ptr<Wire> network, shm::Links* links,
               std::atomic<std::uint64_t>& bytes_between_machines);

  [[nodiscard]] const char* name() const override { return network_->name(); }
  [[nodiscard]] std::string address() const override { return network_->address(); }
  void start(std::vector<std::string> addresses) override { network_->start(std::move(addresses)); }

  void send(Transfer& transfer, const void* data, std::size_t bytes) override;
  void receive(Transfer& transfer, void* data, std::size_t bytes) override;
  bool retire(const Transfer& transfer) override;
  [[nodiscard]] std::string fault_of(const Transfer& transfer) const override;

  bool progress() override;
  bool arm() override;
  [[nodiscard]] int events() const override { return both_ ? both_.get() : network_->events(); }

  void flush(double seconds) override { network_->flush(seconds); }
  void close(std::span<const Transfer> unfinished) noexcept override;
  [[nodiscard]] int connections() const override { return network_->connections(); }

 private:
  [[nodiscard]] bool linked(const Transfer& transfer) const {
    return links_ != nullptr && links_->reach(transfer.peer);
  }

  const Roster& roster_;
  std::unique_ptr<Wire> network_;
  shm::Links* links_;
  std::atomic<std::uint64_t>& bytes_between_machines_;
  Socket both_;         // An epoll set of the two levels' descriptors.
  bool moved_ = false;  // arm() made progress, which progress() has not reported.
};

}  // namespace sw::net
