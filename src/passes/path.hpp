#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "partition/pass.hpp"

namespace sw {

// An entry into a unit, or an exit from it. Plain bytes that cross processes.
struct Visit {
  std::uint32_t unit = 0;
  Tracks tracks = Tracks::none;  // On a path, they include the weights.
  std::uint16_t enters = 1;

  [[nodiscard]] Visit entry() const { return {unit, tracks, 1}; }
  [[nodiscard]] Visit exit() const { return {unit, tracks, 0}; }
  bool operator==(const Visit&) const = default;
  bool operator<(const Visit& other) const {
    return std::tie(unit, tracks, enters) < std::tie(other.unit, other.tracks, other.enters);
  }
};

// A pass's visits in order. An exit ends the latest such entry, and an entry with none lasts to the
// end.
using Path = std::vector<Visit>;

// Whether a pass of this kind would come to unit `a` before `b`, going by their numbers alone.
constexpr bool comes_first(Pass pass, const Visit& a, const Visit& b) {
  return pass == Pass::backward ? a.unit > b.unit : a.unit < b.unit;
}

// A path with the entries of both in their order, which shares as many as it can. A shared one
// lasts until both have left it.
Path merge(const Path& a, const Path& b, Pass pass);

// The path that backward would take after this forward path.
Path mirror(const Path& forward);

}  // namespace sw
