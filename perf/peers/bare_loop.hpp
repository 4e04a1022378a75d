// What the memory system allows: ranks map each other's buffers and run one plain loop between two
// barriers. It checks nothing, and knows only fp32 sums out of place.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "perf/collectives/backend.hpp"

namespace sw::perf {

class BareLoop final : public Backend {
 public:
  explicit BareLoop(sw_comm* comm);

  // Memory that every rank maps. Calls must use it from its start. Collective.
  Memory allocate(std::int64_t bytes);

  void prepare(const std::vector<Call>& calls) override;
  void launch() override;

 private:
  // One allocation of each rank, as mapped here.
  using Mapping = std::vector<Memory>;

  [[nodiscard]] std::vector<float*> on_all_ranks(const void* own) const;
  void sum(std::int64_t begin, std::int64_t count, float* out) const;
  void barrier();

  sw_comm* comm_;
  sw_comm_info info_;
  std::vector<Mapping> mappings_;
  std::vector<std::atomic<std::uint64_t>*> arrivals_;
  std::uint64_t barriers_ = 0;
  Call call_{};
  std::vector<float*> send_;
  std::vector<float*> recv_;
};

}  // namespace sw::perf
