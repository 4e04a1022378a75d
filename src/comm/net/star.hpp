#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/bootstrap.hpp"
#include "comm/net/door.hpp"

namespace sw::net {

Introduction introduce(int rank, int size, std::string job);

// A job that is starting, with a link from each rank to rank 0.
class Star final : public Bootstrap {
 public:
  // Rank 0's side and the others'. Both block until all ranks have joined.
  Star(std::shared_ptr<Door> door, const Patience& patience);
  Star(const Approach& approach, const Introduction& self, const Key& key);

  void all_gather(const void* mine, void* all, std::size_t bytes) override;

  // The listener at which `bootstrap` met its job: null unless it met over TCP and this is rank 0.
  // Whoever keeps serving it refuses latecomers with a reason.
  static std::shared_ptr<Door> door_of(const Bootstrap& bootstrap);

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

  Patience patience_;
  int size_;
  std::shared_ptr<Door> door_;  // Only on rank 0.
  std::string host_;
  std::vector<Link> links_;
};

}  // namespace sw::net
