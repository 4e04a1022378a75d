// What the disk takes for a step's bytes, with none of the library's code.
#include <fcntl.h>
#include <unistd.h>

#include <future>

#include "base/fork.hpp"
#include "perf/offload/measure.hpp"

namespace sw::perf {
namespace {

constexpr std::size_t kPlainBlock = std::size_t{8} << 20;

}  // namespace

Timed plain_disk_work(const Bench& bench, std::size_t bytes, int threads) {
  const auto file = std::make_shared<UnforkedDescriptor>(
      open(bench.disk_path.c_str(), O_TMPFILE | O_RDWR | O_DIRECT | O_CLOEXEC, 0600));
  if (!*file) fail_errno(cat("can't make a file for direct I/O in ", bench.disk_path));
  const auto blocks =
      std::make_shared<Buffer>(filled(bench, threads * kPlainBlock / sizeof(float), Tier::host));
  const auto share = [=](int thread, bool reads) {
    std::byte* block = blocks->data() + thread * kPlainBlock;
    for (std::size_t at = thread * kPlainBlock; at < bytes; at += threads * kPlainBlock) {
      const std::size_t length = std::min(kPlainBlock, round_up(bytes - at, 4096));
      const auto whole = static_cast<ssize_t>(length);
      const auto offset = static_cast<off_t>(at);
      if (reads && pread(file->get(), block, length, offset) != whole) fail_errno("pread");
      if (pwrite(file->get(), block, length, offset) != whole) fail_errno("pwrite");
    }
  };
  for (int thread = 0; thread < threads; ++thread) share(thread, false);
  return {[=] {
    std::vector<std::future<void>> running;
    running.reserve(threads);
    for (int thread = 0; thread < threads; ++thread)
      running.push_back(std::async(std::launch::async, share, thread, true));
    for (std::future<void>& one : running) one.get();
  }};
}

}  // namespace sw::perf
