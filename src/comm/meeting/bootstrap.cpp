#include "comm/meeting/bootstrap.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/log.hpp"

namespace sw {

void WaitLimits::check_cancel() const {
  if (cancel != nullptr && __atomic_load_n(cancel, __ATOMIC_RELAXED) != 0) {
    fail(SW_ERROR_ABORTED, "cancelled by the caller");
  }
}

void WaitNotice::give(const std::string& awaited, const std::string& advice) {
  given_ = true;
  log_notice("rank ", rank_, " has waited ", limits_.notice, " s for ", awaited,
             ", and gives up after ", limits_.timeout, " s", advice.empty() ? "" : "; ", advice);
}

std::vector<std::string> gather_texts(Bootstrap& bootstrap, int size, const std::string& mine) {
  const std::vector<std::uint64_t> lengths =
      gather_values(bootstrap, size, std::uint64_t{mine.size()});
  const std::size_t longest = *std::max_element(lengths.begin(), lengths.end());
  std::vector<std::string> texts(lengths.size());
  if (longest == 0) return texts;

  std::string padded = mine;
  padded.resize(longest);
  std::string all(longest * texts.size(), '\0');
  bootstrap.all_gather(padded.data(), all.data(), longest);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank] = all.substr(rank * longest, lengths[rank]);
  }
  return texts;
}

void agree_on(Bootstrap& bootstrap, int size, const std::function<void()>& work) {
  std::string outcome;  // Empty, or a status in one byte and then its message.
  try {
    work();
  } catch (...) {
    const Error error = current_error();
    if (size == 1) throw Error(error);
    outcome = static_cast<char>(error.status()) + std::string(error.what());
  }
  const std::vector<std::string> outcomes = gather_texts(bootstrap, size, outcome);
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank) {
    const std::string& other = outcomes[rank];
    if (!other.empty()) {
      fail(static_cast<unsigned char>(other[0]), "rank ", rank, ": ", other.substr(1));
    }
  }
}

}  // namespace sw
