#pragma once

#include <vector>

#include "comm/transports/nccl/session.hpp"

namespace sw::nccl {

// A transport's sessions: that of all ranks, and this rank's team's in each division into teams.
// Every function may be called from any thread.
class Sessions {
 public:
  // Null `teams` stand for all ranks. A session that comes after abort() is aborted too.
  void add(const Teams* teams, std::shared_ptr<Session> session);
  // Null if it was never added.
  [[nodiscard]] Session* find(const Teams* teams) const;

  // As in Session, for all of them.
  void poll() const;
  bool abort() noexcept;
  void close() const noexcept;

 private:
  struct Entry {
    std::uint64_t digest;
    std::shared_ptr<Session> session;
  };

  [[nodiscard]] std::vector<Entry> entries() const;

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;  // In one order on all ranks.
  bool aborted_ = false;
};

}  // namespace sw::nccl
