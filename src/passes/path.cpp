#include "passes/path.hpp"

#include <algorithm>
#include <limits>
#include <map>

namespace sw {
namespace {

constexpr std::size_t kUnpaired = std::numeric_limits<std::size_t>::max();

// For each exit the index of its entry, and for each entry that of its exit.
std::vector<std::size_t> pair_up(const Path& path) {
  std::vector<std::size_t> partners(path.size(), kUnpaired);
  std::map<Visit, std::vector<std::size_t>> open;
  for (std::size_t at = 0; at < path.size(); ++at) {
    std::vector<std::size_t>& entries = open[path[at].entry()];
    if (path[at].enters != 0) {
      entries.push_back(at);
    } else if (!entries.empty()) {
      partners[at] = entries.back();
      partners[entries.back()] = at;
      entries.pop_back();
    }
  }
  return partners;
}

// One of two paths that are being merged.
struct MergeSide {
  explicit MergeSide(const Path& of)
      : path(of), partners(pair_up(of)), twins(of.size(), kUnpaired) {}

  [[nodiscard]] bool over() const { return at == path.size(); }
  [[nodiscard]] bool alone() const { return !over() && twins[at] == kUnpaired; }

  // Takes the exits that come next. The last side to leave a shared entry writes the exit.
  void take_exits(const MergeSide& other, Path& merged) {
    for (; !over() && path[at].enters == 0; ++at) {
      if (partners[at] == kUnpaired) continue;
      const std::size_t twin = twins[partners[at]];
      if (twin == kUnpaired || other.partners[twin] < other.at) merged.push_back(path[at]);
    }
  }

  const Path& path;
  std::vector<std::size_t> partners;
  std::vector<std::size_t> twins;  // For each entry, the other path's that it shares.
  std::size_t at = 0;
};

// Finds a longest common subsequence of the entries, by Hunt and Szymanski's method, whose cost
// follows the number of equal pairs.
void find_twins(MergeSide& a, MergeSide& b) {
  std::map<Visit, std::vector<std::size_t>> places;  // In `a`, last first.
  for (std::size_t at = a.path.size(); at-- > 0;) {
    if (a.path[at].enters != 0) places[a.path[at]].push_back(at);
  }
  struct Link {
    std::size_t in_a, in_b, before;
  };
  std::vector<Link> links;
  std::vector<std::size_t> ends;  // For each length, the link that ends earliest in `a`.
  for (std::size_t in_b = 0; in_b < b.path.size(); ++in_b) {
    for (const std::size_t in_a : places[b.path[in_b]]) {
      const auto end = std::ranges::lower_bound(ends, in_a, {},
                                                [&](std::size_t link) { return links[link].in_a; });
      if (end != ends.end() && links[*end].in_a == in_a) continue;
      links.push_back({in_a, in_b, end == ends.begin() ? kUnpaired : *(end - 1)});
      (end == ends.end() ? ends.emplace_back() : *end) = links.size() - 1;
    }
  }
  for (std::size_t link = ends.empty() ? kUnpaired : ends.back(); link != kUnpaired;
       link = links[link].before) {
    a.twins[links[link].in_a] = links[link].in_b;
    b.twins[links[link].in_b] = links[link].in_a;
  }
}

}  // namespace

Path merge(const Path& a, const Path& b, Pass pass) {
  if (a == b || a.empty()) return b;
  MergeSide first(a);
  MergeSide second(b);
  find_twins(first, second);
  Path merged;
  for (;;) {
    first.take_exits(second, merged);
    second.take_exits(first, merged);
    if (first.over() && second.over()) return merged;
    if (second.alone() && (!first.alone() || comes_first(pass, b[second.at], a[first.at]))) {
      merged.push_back(b[second.at++]);
    } else {
      if (!first.alone()) ++second.at;
      merged.push_back(a[first.at++]);
    }
  }
}

Path mirror(const Path& forward) {
  const std::vector<std::size_t> partners = pair_up(forward);
  Path backward;
  for (std::size_t at = 0; at < forward.size(); ++at) {
    if (forward[at].enters != 0 && partners[at] == kUnpaired) backward.push_back(forward[at]);
  }
  for (std::size_t at = forward.size(); at-- > 0;) {
    backward.push_back(forward[at].enters != 0 ? forward[at].exit() : forward[at].entry());
  }
  return backward;
}

}  // namespace sw
