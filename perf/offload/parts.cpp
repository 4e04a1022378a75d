// The CPU's update and the staging pipeline, each beside the least that its work could take.
#include <cstdio>

#include "device/workers.hpp"
#include "perf/offload/measure.hpp"

namespace sw::perf {
namespace {

// Reads the four arrays and writes three, as AdamW does, with next to no arithmetic.
#ifdef __x86_64__
[[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
void stream_arrays(const UpdateSegment& segment, std::size_t begin, std::size_t end) {
  using Line = float __attribute__((vector_size(64), aligned(4)));
  const float* gradient = segment.gradient;
  float* weight = segment.weight;
  float* moment1 = segment.moment1;
  float* moment2 = segment.moment2;
  for (std::size_t i = begin; i + 16 <= end; i += 16) {
    // All loads come first: one that follows a store to the same offset of another page stalls.
    const Line g = *reinterpret_cast<const Line*>(gradient + i);
    const Line w = *reinterpret_cast<Line*>(weight + i);
    const Line m = *reinterpret_cast<Line*>(moment1 + i);
    const Line v = *reinterpret_cast<Line*>(moment2 + i);
    *reinterpret_cast<Line*>(weight + i) = w + g;
    *reinterpret_cast<Line*>(moment1 + i) = m + g;
    *reinterpret_cast<Line*>(moment2 + i) = v + g;
  }
}

}  // namespace

void print_update(const Bench& bench) {
  std::printf("\n# The CPU's AdamW beside a loop that only streams its arrays (ns per element)\n");
  std::printf("%12s %9s %9s %13s %11s %16s\n", "elements", "stream", "adamw", "adamw/stream",
              "with bf16", "with norm, bf16");
  Workers& workers = bench.device().workers();
  for (const std::size_t count : bench.sizes()) {
    const AdamArrays arrays(bench, count, Tier::host);
    const UpdateSegment plain = arrays.segment(false);
    const UpdateSegment rounding = arrays.segment(true);
    const FloatSpan gradients = arrays.gradients();
    const auto stream = [&](std::size_t begin, std::size_t end) {
      stream_arrays(plain, begin, end);
    };
    const auto whole = [&] {
      workers.sum_squares({&gradients, 1});
      workers.update({&rounding, 1});
    };
    const auto seconds =
        median_seconds(bench, {{[&] { workers.for_ranges(count, 1 << 16, stream); }},
                               {[&] {
                                 workers.update({&plain, 1});
                               }},
                               {[&] {
                                 workers.update({&rounding, 1});
                               }},
                               {whole}});
    const double ns = 1e9 / static_cast<double>(count);
    std::printf("%12zu %9.3f %9.3f %13.2f %11.3f %16.3f\n", count, seconds[0] * ns, seconds[1] * ns,
                seconds[1] / seconds[0], seconds[2] * ns, seconds[3] * ns);
  }
}

void print_staging(const Bench& bench) {
  const Buffer on_device = filled(bench, bench.elements, Tier::device);
  const Buffer pinned = filled(bench, bench.elements, Tier::host);
  const auto bytes = static_cast<std::int64_t>(pinned.size());
  sw_pipeline* pipeline = nullptr;
  ok(sw_pipeline_create(bench.handle, SW_AUTO, SW_AUTO, &pipeline));
  const std::unique_ptr<sw_pipeline, decltype(&sw_pipeline_destroy)> owner(pipeline,
                                                                           sw_pipeline_destroy);

  const auto copy = [&](const Buffer& from, const Buffer& to) {
    ok(sw_copy(bench.handle, from.data(), to.data(), bytes, nullptr));
  };
  const auto stage = [&](const void* source, void* destination) {
    const sw_chunk_fn nothing = [](void*, void*, std::int64_t, std::int64_t) { return 0; };
    ok(sw_pipeline_run(pipeline, source, destination, bytes, nothing, nullptr, nullptr));
  };
  const auto seconds =
      median_seconds(bench, {{[&] { copy(on_device, pinned); }},
                             {[&] { stage(on_device.data(), nullptr); }},
                             {[&] { copy(pinned, on_device); }},
                             {[&] { stage(nullptr, on_device.data()); }},
                             {[&] { stage(on_device.data(), on_device.data()); }}});
  const bool denied = bench.device().ledger()->pageable().in_use() != 0;
  std::printf("\n# Staging %s beside plain copies of %s memory (GB/s)\n",
              format_bytes(pinned.size()).c_str(),
              denied ? "pageable (pinning was denied)" : "pinned");
  std::printf("%12s %9s %9s %14s\n", "direction", "plain", "pipeline", "pipeline/plain");
  const auto row = [&](const char* direction, double plain, double staged) {
    const double gigabytes = static_cast<double>(bytes) / 1e9;
    std::printf("%12s %9.2f %9.2f %14.2f\n", direction, gigabytes / plain, gigabytes / staged,
                plain / staged);
  };
  row("to host", seconds[0], seconds[1]);
  row("to device", seconds[2], seconds[3]);
  row("round trip", seconds[0] + seconds[2], seconds[4]);
}

}  // namespace sw::perf
