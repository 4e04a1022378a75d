#include "passes/path.hpp"

#include <algorithm>
#include <map>

#include "support/property.hpp"

namespace sw::test {
namespace {

Visit entry_into(std::uint32_t unit) { return {unit, Tracks::both}; }

Path one_after_another(const std::vector<std::uint32_t>& units) {
  Path path;
  for (const std::uint32_t unit : units) {
    path.insert(path.end(), {entry_into(unit), entry_into(unit).exit()});
  }
  return path;
}

// Units may be missing, repeated or nested, and are left in any order.
Path any_path() {
  Path path;
  Path open;
  for (int entries = pick(0, 8); entries > 0 || !open.empty();) {
    if (entries > 0 && (open.empty() || pick(0, 2) == 0)) {
      path.push_back(open.emplace_back(entry_into(pick(0U, 4U))));
      --entries;
    } else {
      const auto left = open.begin() + pick<std::ptrdiff_t>(0, std::ssize(open) - 1);
      path.push_back(left->exit());
      open.erase(left);
    }
  }
  return path;
}

Path entries_of(Path path) {
  std::erase_if(path, [](const Visit& visit) { return visit.enters == 0; });
  return path;
}

std::size_t longest_common(const Path& a, const Path& b) {
  std::vector longest(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      longest[i + 1][j + 1] =
          a[i] == b[j] ? longest[i][j] + 1 : std::max(longest[i][j + 1], longest[i + 1][j]);
    }
  }
  return longest.back().back();
}

bool leaves_what_it_enters(const Path& path) {
  std::map<Visit, int> depths;
  for (const Visit& visit : path) {
    if ((depths[visit.entry()] += visit.enters != 0 ? 1 : -1) < 0) return false;
  }
  return std::ranges::all_of(depths, [](const auto& depth) { return depth.second == 0; });
}

RC_GTEST_PROP(Merge, IsAShortestPathWithTheEntriesOfBoth, ()) {
  const Path a = any_path();
  const Path b = any_path();
  const Path merged = merge(a, b, Pass::forward);
  const Path all = entries_of(merged);
  const std::array parts{entries_of(a), entries_of(b)};
  for (const Path& part : parts) RC_ASSERT(longest_common(part, all) == part.size());
  RC_ASSERT(all.size() == parts[0].size() + parts[1].size() - longest_common(parts[0], parts[1]));
  RC_ASSERT(leaves_what_it_enters(merged));
}

TEST(Merge, PutsSkippedUnitsInTheOrderOfTheirNumbers) {
  const Path all = one_after_another({1, 2, 3, 4, 5});
  const Path even = one_after_another({1, 2, 4, 5});
  const Path odd = one_after_another({1, 3, 5});
  EXPECT_EQ(merge(even, odd, Pass::forward), all);
  EXPECT_EQ(merge(mirror(odd), mirror(even), Pass::backward), mirror(all));
}

TEST(Merge, KeepsASharedUnitEnteredAroundWhatEitherHasInside) {
  const auto around = [](Path inner) {
    inner.insert(inner.begin(), entry_into(0));
    inner.push_back(entry_into(0).exit());
    return inner;
  };
  EXPECT_EQ(merge(around(one_after_another({2})), around(one_after_another({1})), Pass::forward),
            around(one_after_another({1, 2})));
}

RC_GTEST_PROP(Mirror, UndoesItself, ()) {
  const Path path = any_path();
  RC_ASSERT(mirror(mirror(path)) == path);
}

TEST(Mirror, BeginsWithTheUnitsThatWereNeverLeft) {
  const Path path{entry_into(0), entry_into(1), entry_into(1).exit()};
  EXPECT_EQ(mirror(path),
            (Path{entry_into(0), entry_into(1), entry_into(1).exit(), entry_into(0).exit()}));
}

}  // namespace
}  // namespace sw::test
