#include "device/cuda/reclaimer.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "device/cuda/gpu.hpp"

namespace sw::cuda::reclaimer {
namespace {

constexpr double kExitSeconds = 10;

struct State {
  pid_t process = getpid();
  std::mutex mutex;
  std::vector<std::shared_ptr<Traffic>> sources;
  std::vector<Buffer> held;
};

// Never destroyed: at exit, CUDA may have gone first.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

// The caller frees the buffers, outside the lock.
std::vector<Buffer> take_held(bool only_if_idle) {
  State& s = state();
  const std::lock_guard lock(s.mutex);
  std::erase_if(s.sources,
                [](const auto& source) { return source.use_count() == 1 && source->idle(); });
  if (s.held.empty() || (only_if_idle && !std::ranges::all_of(s.sources, &Traffic::idle)))
    return {};
  return std::exchange(s.held, {});
}

void await_traffic() {
  State& s = state();
  if (s.process != getpid()) return;  // A forked child can't use CUDA.
  const std::lock_guard lock(s.mutex);
  const Backoff backoff;
  const auto over = [](const auto& source) { return source->abandoned() || source->idle(); };
  while (!std::ranges::all_of(s.sources, over) && backoff.elapsed() < kExitSeconds) backoff.pause();
}

}  // namespace

void watch(std::shared_ptr<Traffic> traffic) {
  // CUDA has started by now, so its own handler runs after this one.
  [[maybe_unused]] static const int registered = std::atexit(await_traffic);
  const std::lock_guard lock(state().mutex);
  state().sources.push_back(std::move(traffic));
}

Buffer guard(Buffer memory) {
  const auto owner = std::make_shared<Buffer>(std::move(memory));
  return {owner->data(), owner->size(), [owner] {
            {
              const std::lock_guard lock(state().mutex);
              state().held.push_back(std::move(*owner));
            }
            collect();
          }};
}

void collect() noexcept { take_held(true); }

bool collect_now() noexcept { return !take_held(false).empty(); }

}  // namespace sw::cuda::reclaimer
