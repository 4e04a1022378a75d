#include "perf/collectives/bench.hpp"

#include <chrono>
#include <numeric>

namespace sw::perf {

Buffers::Buffers(const std::function<Memory(std::int64_t)>& allocate, std::int64_t bytes,
                 int slot_count)
    : slots(slot_count),
      stride((bytes / 256 + 1) * 256),
      send(allocate(stride * slots)),
      recv(allocate(stride * slots)) {}

Bench::Bench(sw_comm* comm, Backend& backend, const Buffers& buffers)
    : comm_(comm), info_(info_of(comm)), backend_(backend), buffers_(buffers) {}

std::vector<Call> Bench::calls(const Case& c) const {
  std::vector<Call> all(buffers_.slots);
  for (int slot = 0; slot < buffers_.slots; ++slot) {
    const std::int64_t offset = slot * buffers_.stride;
    all[slot] = c.call(info_.rank, static_cast<std::byte*>(buffers_.send.get()) + offset,
                       static_cast<std::byte*>(buffers_.recv.get()) + offset);
  }
  return all;
}

template <class T>
std::vector<T> Bench::from_all_ranks(T value) {
  std::vector<T> values(info_.world_size);
  constexpr std::int64_t kBytes = sizeof value;
  const Memory memory = library_memory(comm_, kBytes * info_.world_size);
  T* all = static_cast<T*>(memory.get());
  check(sw_copy(comm_, &value, all + info_.rank, kBytes, nullptr));
  check(sw_all_gather(all + info_.rank, all, kBytes, SW_UINT8, comm_, nullptr));
  check(sw_copy(comm_, all, values.data(), kBytes * info_.world_size, nullptr));
  return values;
}

void Bench::fill(const Case& c, int seed) {
  // No right output has every bit set, but for a sum of 255 in uint8.
  const std::vector<std::byte> unwritten(c.recv_count() * c.element_bytes(), std::byte{0xFF});
  for (const Call& call : calls(c)) {
    const auto input = c.input(info_.rank, seed++);
    check(sw_copy(comm_, unwritten.data(), call.recv, std::ssize(unwritten), nullptr));
    check(sw_copy(comm_, input.data(), const_cast<void*>(call.send), std::ssize(input), nullptr));
  }
}

std::int64_t Bench::count_wrong(const Case& c, int seed) {
  fill(c, seed);
  backend_.prepare(calls(c));
  backend_.launch();
  backend_.synchronize();
  std::vector<std::byte> output(c.recv_count() * c.element_bytes());
  std::int64_t wrong = 0;
  for (const Call& call : calls(c)) {
    check(sw_copy(comm_, call.recv, output.data(), std::ssize(output), nullptr));
    wrong += c.count_wrong(output, info_.rank, seed++);
  }
  const auto all = from_all_ranks(wrong);
  return std::accumulate(all.begin(), all.end(), std::int64_t{0});
}

std::vector<double> Bench::time(const Case& c, const Timing& timing) {
  backend_.prepare(calls(c));
  // Warming up comes after the barrier, so that ranks start in step however the barrier woke them.
  check(sw_barrier(comm_, nullptr));
  for (int i = 0; i < timing.warmups; ++i) backend_.launch();
  backend_.synchronize();

  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < timing.iterations; ++i) {
    backend_.launch();
    if (!timing.blocking) continue;
    backend_.synchronize();
    check(sw_barrier(comm_, nullptr));
  }
  backend_.synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return from_all_ranks(elapsed.count() / timing.iterations / buffers_.slots);
}

}  // namespace sw::perf
