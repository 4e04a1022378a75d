// The way that a move's pieces take between ranks that lie on several machines. A piece that many
// ranks take crosses to each machine once, and is handed on there. This is a value with no I/O.
#pragma once

#include <span>
#include <vector>

#include "base/settings.hpp"
#include "comm/calls/lowering.hpp"

namespace sw {

// The ranks of a move by machine. Machines are numbered in the order of their first ranks.
class MachineGroups {
 public:
  // `machines` has a number below its size for each rank of the communicator.
  MachineGroups(const Move& move, std::span<const int> machines);

  [[nodiscard]] int count() const { return static_cast<int>(starts_.size()) - 1; }
  [[nodiscard]] int machine_of(int rank) const { return machine_of_[rank]; }
  [[nodiscard]] std::span<const int> ranks_on(int machine) const {
    return std::span(sorted_).subspan(starts_[machine], starts_[machine + 1] - starts_[machine]);
  }
  // Who stands in for `rank` on a machine: itself at home, and elsewhere each rank there in turn.
  [[nodiscard]] int agent(int rank, int machine) const;
  // Whether sums in that order are taken on each machine first, which differs from rank order.
  [[nodiscard]] bool sums_apart(SumOrder order) const {
    return order == SumOrder::machine && count() > 1 && count() < std::ssize(sorted_);
  }

 private:
  std::vector<int> machine_of_;
  std::vector<int> sorted_;     // The first machine's ranks, then the second's, and so on.
  std::vector<int> positions_;  // Of each rank in `sorted_`.
  std::vector<int> starts_;
};

// The type of a machine's partial sum, which is not rounded.
constexpr DType partial_type(DType type) { return is_16_bit(type) ? DType::float32 : type; }

// A sum is over all ranks, over one machine's, or over each machine's partial sum.
enum class SumKind { whole, partial, of_partial_sums };

cpu::Reduction reduction(const Move& move, SumKind kind, std::span<const void* const> sources,
                         void* destination, std::size_t count);

// One rank's part in a move. A transport cuts every stretch into chunks of one length, and takes
// each chunk through the stages in turn. All ranks of the move have the same number of stages.
struct Route {
  // Elements in the caller's buffers, or in a slot, where the transport holds a chunk of them. A
  // slot is read by the sums of the stage that fills it, or else in the next stage.
  struct Stretch {
    std::size_t count = 0;
    std::size_t element = 1;  // In bytes.
    std::byte* data = nullptr;
    int slot = -1;
  };
  struct Transfer {
    int peer;  // A rank of the communicator.
    Stretch stretch;
  };
  struct Sum {
    SumKind kind;
    std::vector<Stretch> terms;
    Stretch result;
  };
  struct Copy {
    Stretch from;
    Stretch to;
  };
  // Two ranks list their transfers with each other in the same order.
  struct Stage {
    std::vector<Transfer> receives;
    std::vector<Transfer> sends;
    std::vector<Copy> copies;  // While the transfers run.
    std::vector<Sum> sums;     // Once they have ended.
  };

  std::vector<Stage> stages;
  std::size_t longest = 0;  // No stretch is longer. It is the same on all ranks.
  std::size_t widest = 1;   // The bytes of the largest element that travels. So is this.
  int slots = 0;            // At most slots_for_each_rank() times the move's size.
};

constexpr int slots_for_each_rank(SumOrder order) { return order == SumOrder::machine ? 2 : 1; }

Route route(const Move& move, std::span<const int> machines, SumOrder order);

}  // namespace sw
