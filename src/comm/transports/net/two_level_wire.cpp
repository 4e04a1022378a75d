#include "comm/transports/net/two_level_wire.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "comm/calls/traffic.hpp"

namespace sw::net {

TwoLevelWire::TwoLevelWire(const Roster& roster, std::unique_ptr<Wire> network, shm::Links* links,
                           std::atomic<std::uint64_t>& bytes_between_machines)
    : roster_(roster),
      network_(std::move(network)),
      links_(links),
      bytes_between_machines_(bytes_between_machines) {
  if (links_ == nullptr) return;
  both_ = Socket(epoll_create1(EPOLL_CLOEXEC));
  for (const int descriptor : {network_->events(), links_->bell()}) {
    epoll_event readable{.events = EPOLLIN, .data = {}};
    if (!both_ || epoll_ctl(both_.get(), EPOLL_CTL_ADD, descriptor, &readable) != 0) {
      fail_errno("can't make an epoll set");
    }
  }
}

void TwoLevelWire::send(Transfer& transfer, const void* data, std::size_t bytes) {
  if (linked(transfer)) return links_->start(transfer, const_cast<void*>(data), bytes);
  if (!roster_.is_local(transfer.peer)) bump(bytes_between_machines_, bytes);
  network_->send(transfer, data, bytes);
}

void TwoLevelWire::receive(Transfer& transfer, void* data, std::size_t bytes) {
  linked(transfer) ? links_->start(transfer, data, bytes)
                   : network_->receive(transfer, data, bytes);
}

bool TwoLevelWire::retire(const Transfer& transfer) {
  return linked(transfer) ? links_->ended(transfer) : network_->retire(transfer);
}

std::string TwoLevelWire::fault_of(const Transfer& transfer) const {
  if (!linked(transfer)) return network_->fault_of(transfer);
  const bool broken = !links_->ended(transfer) && links_->gone(transfer.peer);
  return broken ? "it no longer uses this machine's shared memory" : "";
}

bool TwoLevelWire::progress() {
  const bool afar = network_->progress();
  const bool near = links_ != nullptr && links_->progress();
  return std::exchange(moved_, false) || afar || near;
}

bool TwoLevelWire::arm() {
  if (links_ != nullptr) {
    links_->arm();
    moved_ = links_->progress() || moved_;
  }
  return !moved_ && network_->arm();
}

void TwoLevelWire::close(std::span<const Transfer> unfinished) noexcept {
  if (links_ != nullptr) links_->close();
  std::vector<Transfer> afar(unfinished.begin(), unfinished.end());
  std::erase_if(afar, [this](const Transfer& transfer) { return linked(transfer); });
  network_->close(afar);
}

}  // namespace sw::net
