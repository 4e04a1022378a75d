#pragma once

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/snapshot.hpp"

namespace sw::checkpoint {

// The saves of one optimizer, of which at most one is under way. Calls that are not const are
// collective over the slices.
//
// A save has three stages: ranks write their files, rank 0 commits, and rank 0 tidies up. Ranks
// agree on the outcome of each. In the background a stage runs on a thread, which makes no
// collective call.
class Saves final : public BackgroundSave {
 public:
  explicit Saves(Optimizer& optimizer);
  Saves(const Saves&) = delete;
  Saves& operator=(const Saves&) = delete;
  // Gives up a save that is under way.
  ~Saves() override;

  // Between passes, with no save pending. Ranks give the same flags and the same list of buffers.
  void save(const Request& request);
  // Whether a background save is under way, or has a failure that no call has thrown yet.
  [[nodiscard]] bool pending() const { return save_ || failure_; }
  // Ends a pending save, and throws its failure.
  void wait();
  // As wait(), unless some rank is still at work on it.
  void poll();

  [[nodiscard]] bool stage_ended() const override;
  void advance() override;
  [[nodiscard]] std::size_t snapshot_bytes() const override { return snapshot_.bytes(); }

 private:
  class Save;

  // Runs a part of the background save. If that throws, the save has failed.
  void attempt(const std::function<void()>& part);

  Optimizer& optimizer_;
  Snapshot snapshot_;
  std::unique_ptr<Save> save_;
  std::optional<Error> failure_;
};

}  // namespace sw::checkpoint
