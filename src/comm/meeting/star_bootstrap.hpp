#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/connector.hpp"
#include "comm/meeting/listener.hpp"

namespace sw::net {

Introduction introduce(int rank, int size, std::string job);

// Where the ranks of the job `name` meet on one machine.
Address local_address_of(const std::string& name);

// The bootstrap in which each rank has a link to rank 0, the leader, over a Unix or a TCP socket.
class StarBootstrap final : public Bootstrap {
 public:
  // The first is for rank 0 and the second for the others. Both block until all ranks have joined.
  StarBootstrap(std::shared_ptr<Listener> listener, const WaitLimits& limits);
  StarBootstrap(const ConnectOptions& options, const Introduction& self, const Key& key);

  void all_gather(const void* mine, void* all, std::size_t bytes) override;

  // The listener at which `bootstrap` met its job: null unless it met over TCP and this is rank 0.
  // Whoever keeps serving it refuses latecomers with a reason.
  static std::shared_ptr<Listener> listener_of(const Bootstrap& bootstrap);

  // On rank 0, a link for each rank, its own closed. Elsewhere, only the link to rank 0.
  std::vector<Link> take_links() { return std::move(links_); }

 private:
  void sharing_failure(const std::function<void()>& work);
  void await_ranks(const std::function<bool(int)>& arrived);
  void answer(std::string_view all);
  std::string await_answer();
  std::optional<Frame> receive(int rank);
  void sleep();
  [[nodiscard]] std::string describe(int rank) const;
  [[nodiscard]] std::string describe(const std::vector<int>& ranks) const;
  // These two are for rank 0.
  [[nodiscard]] std::string awaited(const std::vector<int>& ranks) const;
  [[nodiscard]] std::string advice() const;
  [[nodiscard]] Error lateness(const std::vector<int>& ranks, std::string_view seconds) const;

  WaitLimits limits_;
  WaitNotice notice_;
  int rank_ = 0;
  int size_;
  std::vector<Link> links_;
  std::shared_ptr<Listener> listener_;             // Only on rank 0.
  std::vector<std::optional<std::string>> parts_;  // Only on rank 0: what has come in this step.
  std::string leader_;                             // On the other ranks: rank 0's `who`.
};

}  // namespace sw::net
