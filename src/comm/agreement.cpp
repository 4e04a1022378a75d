#include "comm/agreement.hpp"

#include <algorithm>

#include "base/hash.hpp"

namespace sw {
namespace {

std::string line_around(const std::string& text, std::size_t position) {
  if (position >= text.size()) return "nothing more";
  const std::size_t begin = position == 0 ? 0 : text.rfind('\n', position - 1) + 1;
  return text.substr(begin, text.find('\n', position) - begin);
}

}  // namespace

void require_same_everywhere(Communicator& comm, const std::string& lines, const Label& label) {
  const std::uint64_t digest = hash_text(lines);
  std::vector<std::uint64_t> digests(static_cast<std::size_t>(comm.size()));
  comm.host_all_gather(&digest, digests.data(), sizeof digest, label);
  const auto odd = std::ranges::find_if(digests, [&](auto d) { return d != digests[0]; });
  if (odd == digests.end()) return;

  // Only the two ranks that the message quotes send their text, which may be long.
  const auto other = static_cast<int>(odd - digests.begin());
  const bool quoted = comm.rank() == 0 || comm.rank() == other;
  const std::vector<std::string> texts = comm.host_all_gather(quoted ? lines : "", label);
  const std::string& ours = texts[0];
  const std::string& theirs = texts[static_cast<std::size_t>(other)];
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
  fail(SW_ERROR_MISMATCH, "ranks differ in ", label.subject, ": rank 0 has ", line_around(ours, at),
       ", rank ", other, " has ", line_around(theirs, at));
}

}  // namespace sw
