#pragma once

#include "optimizer/disk_walk.hpp"
#include "optimizer/whole_tensors.hpp"

namespace sw {

// What a caller's rule gets of one tensor. See sw_piece.
struct RulePiece {
  Id tensor = 0;
  Window weights;
  float* gradient = nullptr;
  std::vector<void*> state{};
  Tier state_tier = Tier::device;
};

// One update by a caller's rule, as the pieces that the caller works on. A rule of elements has a
// batch for each tier and for each window from disk, and a rule of whole tensors has one for each
// round.
class Batches {
 public:
  // What the rule gets of a tensor.
  enum class Need : std::uint8_t { nothing, weights, gradient_too };

  // `needs` has an entry for each tensor.
  Batches(const ShardStore& store, WholeTensors& wholes, DiskWalk& walk, Id rule,
          std::vector<Need> needs);

  // The CPU scales the host tier at once, so the stream must have no work on it left.
  void scale_gradients(double scale, Stream& stream);
  // Takes the last batch back. There are no pieces after the last one.
  void next(Stream& stream);
  [[nodiscard]] const std::vector<RulePiece>& pieces() const { return pieces_; }

 private:
  // These start to read what the rule needs from disk.
  void begin_walk();
  void begin_rounds();
  void take_shards(Tier tier);
  void take_visits(std::span<const DiskWalk::Visit> visits);
  void take_wholes(std::span<const Assignment::Task> round, Stream& stream);
  // The piece has the addresses of the state in memory. Those in a window are the caller's to set.
  RulePiece& add(Id tensor, Window weights, float* gradient, Tier state_tier);
  [[nodiscard]] float* gradient_of(Id tensor, Id part, std::size_t index) const;

  const ShardStore& store_;
  WholeTensors& wholes_;
  DiskWalk& walk_;
  Id rule_;
  std::vector<const Slot*> states_;
  std::vector<Need> needs_;
  Label label_;
  std::size_t next_ = 0;
  bool walking_ = false;  // Whether the disk has more to read or to write.
  std::vector<WholeTensors::Trip> away_;
  std::vector<RulePiece> pieces_;
};

}  // namespace sw
