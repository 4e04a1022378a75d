#include "device/workers.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/settings.hpp"
#include "device/share.hpp"
#include "device/thread_pool.hpp"

namespace sw {
namespace {

// Waking a thread takes about as long as moving this much.
constexpr std::size_t kLeastSharedBytes = std::size_t{1} << 20;
// In elements; a multiple of kNormBlock.
constexpr std::size_t kGrain = std::size_t{1} << 16;
// More pieces than threads, so that a thread that lost its core delays little.
constexpr std::size_t kPiecesPerThread = 8;

std::unique_ptr<ThreadPool> make_pool(int threads, const MachineShare& share) {
  check_threads(threads);
  if (threads == 1) return std::make_unique<ThreadPool>(0, CpuSet{});
  CoreShare cores = share.cores(Machine::current());
  if (threads < 0) {
    threads = cores.count;
    if (const auto quota = cpu_quota("", share.sharers())) {
      threads = std::clamp(static_cast<int>(std::ceil(*quota)), 1, threads);
    }
  }
  // A caller that asks for more than its share knows that the other cores are free.
  if (static_cast<std::size_t>(threads) > cores.cpus.size()) cores.cpus = share.allowed();
  return std::make_unique<ThreadPool>(threads - 1, std::move(cores.cpus));
}

template <class T>
T* advanced(T* pointer, std::size_t count, DType type) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  if (pointer == nullptr) return nullptr;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + count * size_of(type));
}

UpdateSegment slice(UpdateSegment segment, std::size_t begin, std::size_t end) {
  segment.weight += begin;
  segment.gradient += begin;
  segment.moment1 = advanced(segment.moment1, begin, DType::float32);
  segment.moment2 = advanced(segment.moment2, begin, DType::float32);
  segment.rounded = advanced(segment.rounded, begin, segment.rounded_type);
  segment.count = end - begin;
  return segment;
}

// Spans laid end to end in blocks, so that one range covers many small ones or part of a large one.
template <class Span>
class Blocks {
 public:
  Blocks(std::span<const Span> spans, std::size_t block) : spans_(spans), block_(block) {
    starts_.reserve(spans.size() + 1);
    starts_.push_back(0);
    for (const Span& span : spans) starts_.push_back(starts_.back() + ceil_div(span.count, block));
  }

  [[nodiscard]] std::size_t count() const { return starts_.back(); }

  // Calls body(span, its first element, its end, the first block) for blocks [begin, end).
  template <class Body>
  void visit(std::size_t begin, std::size_t end, const Body& body) const {
    const auto after = std::upper_bound(starts_.begin(), starts_.end(), begin);
    for (auto i = static_cast<std::size_t>(after - starts_.begin()) - 1; begin < end; ++i) {
      const std::size_t stop = std::min(end, starts_[i + 1]);
      body(spans_[i], (begin - starts_[i]) * block_,
           std::min((stop - starts_[i]) * block_, spans_[i].count), begin);
      begin = stop;
    }
  }

 private:
  std::span<const Span> spans_;
  std::size_t block_;
  std::vector<std::size_t> starts_;
};

}  // namespace

void check_threads(int threads) {
  require(threads == SW_AUTO || (threads >= 1 && threads <= kMaxThreads), "threads is ", threads,
          "; it must be from 1 to ", kMaxThreads, ", or SW_AUTO");
}

Workers::Workers(int threads) : Workers(threads, MachineShare()) {}

Workers::Workers(int threads, const MachineShare& share)
    : pool_(make_pool(threads, share)), cache_bytes_(cache_bytes()) {}

Workers::~Workers() = default;

int Workers::threads() const { return pool_->helpers() + 1; }

cpu::Stores Workers::stores_for(std::size_t bytes) const {
  return bytes >= cache_bytes_ ? cpu::Stores::streaming : cpu::Stores::cached;
}

bool Workers::alone(std::size_t bytes) const {
  return pool_->helpers() == 0 || bytes < kLeastSharedBytes;
}

void Workers::for_ranges(std::size_t count, std::size_t grain,
                         const std::function<void(std::size_t, std::size_t)>& body) {
  if (count == 0) return;
  if (pool_->helpers() == 0 || count <= grain) return body(0, count);
  const std::size_t pieces = static_cast<std::size_t>(threads()) * kPiecesPerThread;
  const std::size_t length = round_up(ceil_div(count, pieces), std::max<std::size_t>(grain, 1));
  pool_->run(ceil_div(count, length), [&](std::size_t piece) {
    body(piece * length, std::min(count, (piece + 1) * length));
  });
}

void Workers::copy(const void* source, void* destination, std::size_t bytes,
                   std::optional<cpu::Stores> chosen) {
  const cpu::Stores stores = chosen.value_or(stores_for(2 * bytes));
  if (alone(2 * bytes)) return cpu::copy(source, destination, bytes, stores);
  for_ranges(bytes, kGrain, [&](std::size_t begin, std::size_t end) {
    cpu::copy(advanced(source, begin, DType::uint8), advanced(destination, begin, DType::uint8),
              end - begin, stores);
  });
}

void Workers::zero(void* destination, std::size_t bytes) {
  for_ranges(bytes, kLeastSharedBytes, [destination](std::size_t begin, std::size_t end) {
    std::memset(advanced(destination, begin, DType::uint8), 0, end - begin);
  });
}

void Workers::reduce(const cpu::Reduction& work, std::optional<cpu::Stores> chosen) {
  const std::size_t bytes = work.count * (work.sources.size() * size_of(work.source_type) +
                                          size_of(work.destination_type));
  const cpu::Stores stores = chosen.value_or(stores_for(bytes));
  if (alone(bytes)) return cpu::reduce(work, stores);
  for_ranges(work.count, kGrain, [&](std::size_t begin, std::size_t end) {
    std::vector<const void*> sources(work.sources.begin(), work.sources.end());
    for (const void*& source : sources) source = advanced(source, begin, work.source_type);
    cpu::Reduction part = work;
    part.sources = sources;
    part.destination = advanced(work.destination, begin, work.destination_type);
    part.count = end - begin;
    cpu::reduce(part, stores);
  });
}

void Workers::convert(const Conversion& work) {
  const std::size_t bytes =
      work.count * (size_of(work.source_type) + size_of(work.destination_type));
  if (alone(bytes)) return cpu::convert(work, stores_for(bytes));
  for_ranges(work.count, kGrain, [&](std::size_t begin, std::size_t end) {
    Conversion part = work;
    part.source = advanced(work.source, begin, work.source_type);
    part.destination = advanced(work.destination, begin, work.destination_type);
    part.count = end - begin;
    cpu::convert(part, stores_for(bytes));
  });
}

std::vector<double> Workers::sum_squares(std::span<const FloatSpan> values) {
  const Blocks blocks(values, kNormBlock);
  std::vector<double> sums(blocks.count());
  constexpr std::size_t kGrainBlocks = kLeastSharedBytes / sizeof(float) / kNormBlock;
  for_ranges(blocks.count(), kGrainBlocks, [&](std::size_t first, std::size_t last) {
    blocks.visit(first, last,
                 [&](const FloatSpan& span, std::size_t begin, std::size_t end, std::size_t block) {
                   cpu::sum_squares({span.data + begin, end - begin}, &sums[block]);
                 });
  });
  return sums;
}

std::uint64_t Workers::fingerprint(std::span<const ByteSpan> spans) {
  const Blocks blocks(spans, kGrain);
  std::vector<std::uint64_t> hashes(blocks.count());
  for_ranges(blocks.count(), kLeastSharedBytes / kGrain, [&](std::size_t first, std::size_t last) {
    blocks.visit(first, last,
                 [&](const ByteSpan& span, std::size_t begin, std::size_t end, std::size_t block) {
                   for (; begin < end; begin += kGrain) {
                     hashes[block++] = hash_bytes(span.data + begin, std::min(kGrain, end - begin));
                   }
                 });
  });
  return hash_bytes(hashes.data(), hashes.size() * sizeof hashes[0]);
}

void Workers::update(std::span<const UpdateSegment> segments) {
  constexpr std::size_t kBlock = 64;  // Threads then share no cache line of an aligned segment.
  constexpr std::size_t kBytesPerElement = 16;
  const Blocks blocks(segments, kBlock);
  const cpu::Stores stores = stores_for(blocks.count() * kBlock * kBytesPerElement);
  for_ranges(blocks.count(), kGrain / kBlock, [&](std::size_t first, std::size_t last) {
    blocks.visit(first, last,
                 [&](const UpdateSegment& segment, std::size_t begin, std::size_t end,
                     std::size_t) { cpu::update(slice(segment, begin, end), stores); });
  });
}

}  // namespace sw
