#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/listener.hpp"

namespace sw::net {

Introduction introduce(int rank, int size, std::string job);

// The bootstrap of a job with an address: each rank has a TCP link to rank 0, the leader.
class TcpBootstrap final : public Bootstrap {
 public:
  // The first is for rank 0 and the second for the others. Both block until all ranks have joined.
  TcpBootstrap(std::shared_ptr<Listener> listener, const WaitLimits& limits);
  TcpBootstrap(const ConnectOptions& options, const Introduction& self, const Key& key);

  void all_gather(const void* mine, void* all, std::size_t bytes) override;

  // The listener at which `bootstrap` met its job: null unless it met over TCP and this is rank 0.
  // Whoever keeps serving it refuses latecomers with a reason.
  static std::shared_ptr<Listener> listener_of(const Bootstrap& bootstrap);

  // On rank 0, a link for each rank, its own closed. Elsewhere, only the link to rank 0.
  std::vector<Link> take_links() { return std::move(links_); }

 private:
  using Parts = std::vector<std::optional<std::string>>;

  std::string exchange(std::string_view mine);
  std::string lead(std::string_view mine);
  std::string follow(std::string_view mine);
  bool collect(Parts& parts);
  void sleep();
  [[nodiscard]] Error loss(int rank) const;
  [[nodiscard]] Error lateness(const Parts& parts) const;

  WaitLimits limits_;
  int size_;
  std::shared_ptr<Listener> listener_;  // Only on rank 0.
  std::string leader_;
  std::vector<Link> links_;
};

}  // namespace sw::net
