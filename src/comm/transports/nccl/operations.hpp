// Which of NCCL's operations carry out a move or a message.
#pragma once

#include "comm/calls/lowering.hpp"
#include "comm/transports/nccl/library.hpp"

namespace sw::nccl {

// Whether a move travels as sends and receives. Those leave out a rank's piece for itself.
inline bool by_messages(const Move& move) {
  return !move.reduces && (move.scatters || move.takers.only != kNoRank);
}

// Whether NCCL leaves nothing to divide.
bool averaged_by_nccl(const Move& move);
// Whether it leaves nothing to divide, widen or add.
bool finished_by_nccl(const Move& move);

// Where NCCL leaves this rank's part of a reduction.
void* sums_of(const Move& move);

// Adds operations to the thread's open NCCL group. After one has failed it adds no more.
class Operations {
 public:
  Operations(const Library& nccl, ncclComm_t comm, cudaStream_t stream)
      : nccl_(nccl), comm_(comm), stream_(stream) {}

  void add(const Move& move);
  void add(const Message& message);
  [[nodiscard]] ncclResult_t result() const { return result_; }

 private:
  void add_reduction(const Move& move);
  void add_broadcasts(const Move& move);
  void add_messages(const Move& move);

  // Both ends know a count, so both skip an empty operation.
  template <class Function, class... Arguments>
  void call(std::size_t count, Function function, Arguments... arguments) {
    if (count != 0 && !failed(result_)) result_ = function(arguments..., comm_, stream_);
  }

  const Library& nccl_;
  ncclComm_t comm_;
  cudaStream_t stream_;
  ncclResult_t result_ = ncclSuccess;
};

}  // namespace sw::nccl
