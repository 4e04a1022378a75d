#pragma once

#include <array>
#include <optional>

#include "passes/path.hpp"

namespace sw {

// What kind of pass the ranks make together. Plain bytes that cross processes.
struct Opening {
  Pass pass = Pass::none;
  Tracks tracks = Tracks::none;
  std::uint16_t reduces = 0;

  bool operator==(const Opening&) const = default;
};

// What earlier passes say about the next. It is the same on every rank.
class Records {
 public:
  // The path that the next pass of this kind is expected to take.
  [[nodiscard]] const Path& path(Pass pass) const { return of(pass).path; }
  // Whether ranks have lately taken different paths in training.
  [[nodiscard]] bool varied() const {
    return of(Pass::forward).varied + of(Pass::backward).varied > 0;
  }
  // The pass that a rank may begin without asking. It is never one that reduces, since another rank
  // may yet have passes to make before it clears its gradients.
  [[nodiscard]] const std::optional<Opening>& expected() const { return of(last_).successor; }

  void began(const Opening& opening);
  // `all` has the visits of every rank.
  void learn(Pass pass, const Path& all, bool ranks_differed);

 private:
  struct Record {
    Path path;
    // While ranks differ, the path has every visit of many passes. `recent` has those of the last
    // `age`, and replaces it from time to time, so that it forgets.
    std::size_t varied = 0;
    Path recent;
    std::size_t age = 0;
    std::optional<Opening> successor;
  };

  Record& of(Pass pass) { return records_.at(static_cast<std::size_t>(pass)); }
  [[nodiscard]] const Record& of(Pass pass) const {
    return records_.at(static_cast<std::size_t>(pass));
  }

  std::array<Record, 3> records_;
  Pass last_ = Pass::backward;
};

}  // namespace sw
