// What the memory system allows: ranks map each other's buffers and run one plain loop between two
// barriers. It checks nothing, and knows only fp32 and sums. Only a broadcast may be in place.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "perf/collectives/backend.hpp"

namespace sw::perf {

class BareLoop final : public Backend {
 public:
  // `streaming` writes past the caches.
  BareLoop(sw_comm* comm, bool streaming);

  // Memory that every rank maps. Calls must use it from its start. Collective.
  Memory allocate(std::int64_t bytes);

  void prepare(const std::vector<Call>& calls) override;
  void launch() override;

 private:
  // One allocation of each rank, as mapped here.
  using Mapping = std::vector<Memory>;

  // Writes the sum of the inputs to each output.
  struct Move {
    std::vector<const float*> inputs;
    std::vector<float*> outputs;
    std::int64_t count;
  };

  static void store(const Move& move, std::int64_t begin, std::int64_t end);
  static void stream(const Move& move);
  [[nodiscard]] std::vector<float*> on_all_ranks(const void* own) const;
  void barrier();

  sw_comm* comm_;
  sw_comm_info info_;
  bool streaming_;
  std::vector<Mapping> mappings_;
  std::vector<std::atomic<std::uint64_t>*> arrivals_;
  std::uint64_t barriers_ = 0;
  std::vector<Move> moves_;
};

}  // namespace sw::perf
