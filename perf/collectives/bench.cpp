#include "perf/collectives/bench.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

#include "perf/collectives/values.hpp"

namespace sw::perf {

Buffers::Buffers(const std::function<Memory(std::int64_t)>& allocate, std::int64_t bytes,
                 int slot_count)
    : slots(slot_count),
      stride((bytes / 256 + 1) * 256),
      send(allocate(stride * slots)),
      recv(allocate(stride * slots)) {}

Bench::Bench(sw_comm* job, sw_comm* comm, Backend& backend, const Buffers& buffers)
    : job_(job), comm_(comm), rank_(info_of(comm).rank), backend_(backend), buffers_(buffers) {}

std::vector<Call> Bench::calls(const Case& c) const {
  std::vector<Call> all(buffers_.slots);
  for (int slot = 0; slot < buffers_.slots; ++slot) {
    const std::int64_t offset = slot * buffers_.stride;
    all[slot] = c.call(rank_, static_cast<std::byte*>(buffers_.send.get()) + offset,
                       static_cast<std::byte*>(buffers_.recv.get()) + offset);
  }
  return all;
}

// Doubles what is there, so that a GPU gets few copies.
void Bench::repeat(const std::vector<std::byte>& pattern, const void* to,
                   std::int64_t bytes) const {
  auto* const start = static_cast<std::byte*>(const_cast<void*>(to));
  std::int64_t done = std::min(bytes, std::ssize(pattern));
  if (done > 0) check(sw_copy(comm_, pattern.data(), start, done, nullptr));
  for (; done < bytes; done *= 2) {
    check(sw_copy(comm_, start, start + done, std::min(done, bytes - done), nullptr));
  }
}

void Bench::fill(const Case& c, int seed) {
  // No right output has every bit set, but for a byte of 255.
  const std::vector<std::byte> unwritten(4096, std::byte{0xFF});
  for (const Call& call : calls(c)) {
    repeat(unwritten, call.recv, c.recv_bytes(rank_));
    repeat(input_pattern(c, rank_, seed++), call.send, c.send_bytes(rank_));
  }
}

std::int64_t Bench::count_wrong(const Case& c, int seed) {
  fill(c, seed);
  backend_.prepare(calls(c));
  backend_.launch();
  backend_.synchronize();
  std::vector<std::byte> output(c.recv_bytes(rank_));
  std::int64_t wrong = 0;
  for (const Call& call : calls(c)) {
    check(sw_copy(comm_, call.recv, output.data(), std::ssize(output), nullptr));
    wrong += perf::count_wrong(c, output, rank_, seed++);
  }
  const auto all = from_all_ranks(job_, wrong);
  return std::accumulate(all.begin(), all.end(), std::int64_t{0});
}

std::vector<double> Bench::time(const Case& c, const Timing& timing) {
  const std::vector<Call> all = calls(c);
  backend_.prepare(all);
  const auto pattern = timing.fresh ? input_pattern(c, rank_, 0) : std::vector<std::byte>();
  const std::int64_t fresh_bytes = timing.fresh ? c.send_bytes(rank_) : 0;
  const auto launch = [&] {
    for (std::int64_t at = 0; at < fresh_bytes; at += std::ssize(pattern)) {
      for (const Call& call : all) {
        std::memcpy(static_cast<std::byte*>(const_cast<void*>(call.send)) + at, pattern.data(),
                    std::min(std::ssize(pattern), fresh_bytes - at));
      }
    }
    backend_.launch();
  };
  // Warming up comes after the barrier, so that ranks start in step however the barrier woke them.
  check(sw_barrier(job_, nullptr));
  for (int i = 0; i < timing.warmups; ++i) launch();
  backend_.synchronize();

  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < timing.iterations; ++i) {
    launch();
    if (timing.blocking != Blocking::none) backend_.synchronize();
    if (timing.blocking == Blocking::wait_for_all_ranks) check(sw_barrier(job_, nullptr));
  }
  backend_.synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return from_all_ranks(job_, elapsed.count() / timing.iterations / buffers_.slots);
}

}  // namespace sw::perf
