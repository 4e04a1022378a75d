// The CUDA kernels' bandwidth beside that of a device-to-device copy, on one GPU.
#include <charconv>
#include <cstdio>
#include <cstring>

#include "device/cuda/cuda_stream.hpp"
#include "kernels/cuda/kernels.hpp"
#include "perf/offload/measure.hpp"
#include "staging/transfer.hpp"

namespace sw::perf {
namespace {

constexpr int kLaunches = 10;  // For each timing, so that waiting for the GPU weighs little.
constexpr std::size_t kTensors = 200;

struct Row {
  const char* name;
  double bytes_per_element;  // Read and written.
  std::function<void()> launch;
};

std::vector<UpdateSegment> cut(const UpdateSegment& whole, std::size_t pieces, std::size_t skip) {
  std::vector<UpdateSegment> segments;
  const std::size_t length = round_up(ceil_div(whole.count, pieces), 64);
  for (std::size_t at = skip; at < whole.count; at += length) {
    UpdateSegment& segment = segments.emplace_back(whole);
    for (float** array : {&segment.weight, &segment.moment1, &segment.moment2}) *array += at;
    segment.gradient += at;
    segment.count = std::min(length, whole.count - at);
  }
  return segments;
}

std::vector<Conversion> cut(const Conversion& whole, std::size_t pieces) {
  std::vector<Conversion> works;
  const std::size_t length = round_up(ceil_div(whole.count, pieces), 64);
  for (std::size_t at = 0; at < whole.count; at += length) {
    Conversion& work = works.emplace_back(whole);
    work.source = element(whole.source, whole.source_type, at);
    work.destination = element(whole.destination, whole.destination_type, at);
    work.count = std::min(length, whole.count - at);
  }
  return works;
}

// What one of `ranks` does with `count` bf16 elements that it has collected from all of them.
Row sum_row(const char* name, Device& device, const void* pieces, std::size_t count, void* sums,
            int ranks) {
  const std::size_t each = count / ranks / 64 * 64;
  const auto* own = static_cast<const std::uint16_t*>(pieces);
  const cuda::PieceSum work{.own = own,
                            .peers = own + each,
                            .stride = each,
                            .destination = static_cast<float*>(sums),
                            .count = each,
                            .divisor = static_cast<float>(ranks)};
  return {name, (2.0 * ranks + 4) * static_cast<double>(each) / static_cast<double>(count),
          [&device, work, ranks] {
            const cudaError_t status = cuda::sum_pieces(
                {&work, 1}, 0, ranks, cuda::CudaStream::native(device.default_stream()));
            require(status == cudaSuccess, "launching a sum failed with CUDA error ", +status);
          }};
}

void print_kernels(const Bench& bench) {
  Device& device = bench.device();
  Stream& stream = device.default_stream();
  const std::size_t count = bench.elements;
  const AdamArrays arrays(bench, count, Tier::device);
  const UpdateSegment all = arrays.segment(true);
  const FloatSpan gradients = arrays.gradients();
  const Buffer spare = filled(bench, count, Tier::device);
  const Buffer sum = device.allocate(sizeof(double), Tier::host);

  const auto update = [&](const std::vector<UpdateSegment>& segments) {
    return [&, segments] { device.update(segments, stream); };
  };
  const auto convert = [&](const Conversion& work) {
    return [&, work] { device.convert(work, stream); };
  };
  const std::vector<Conversion> staged =
      cut({all.rounded, DType::bfloat16, spare.data(), DType::bfloat16, count}, kTensors);
  const std::vector<Row> rows{
      {"copy", 8, [&] { device.copy(all.gradient, spare.data(), 4 * count, stream); }},
      {"adamw_bf16", 30, update({all})},
      {"adamw_200_tensors", 28, update(cut(arrays.segment(false), kTensors, 0))},
      {"adamw_misaligned", 28, update(cut(arrays.segment(false), 1, 1))},
      {"norm", 4,
       [&] {
         device.sum_squares({&gradients, 1}, reinterpret_cast<double*>(sum.data()), stream);
       }},
      {"round_to_bf16", 6,
       convert({all.weight, DType::float32, all.rounded, DType::bfloat16, count})},
      {"accumulate_bf16", 10,
       convert({all.rounded, DType::bfloat16, spare.data(), DType::float32, count, true})},
      {"stage_200_tensors", 4, [&] { device.convert_all(staged, stream); }},
      sum_row("sum_2_ranks", device, all.rounded, count, spare.data(), 2),
      sum_row("sum_8_ranks", device, all.rounded, count, spare.data(), 8)};

  std::vector<Timed> contenders;
  contenders.reserve(rows.size());
  for (const Row& row : rows) {
    contenders.push_back({[&row] {
      for (int i = 0; i < kLaunches; ++i) row.launch();
    }});
  }
  const std::vector<double> seconds = median_seconds(bench, contenders);
  const auto bandwidth = [&](std::size_t i) {
    return rows[i].bytes_per_element * static_cast<double>(count) * kLaunches / seconds[i] / 1e9;
  };
  std::printf("# %zu elements on GPU %d, medians of %d\n", count, device.index(), bench.rounds);
  std::printf("# %-18s %10s %10s %10s\n", "kernel", "ms", "GB/s", "of copy");
  for (std::size_t i = 0; i < rows.size(); ++i) {
    std::printf("%-20s %10.3f %10.1f %10.3f\n", rows[i].name, seconds[i] * 1e3 / kLaunches,
                bandwidth(i), bandwidth(i) / bandwidth(0));
  }
}

std::size_t read_elements(int argc, char** argv) {
  if (argc == 1) return 200'000'000;
  double elements = 0;
  const char* end = argv[1] + std::strlen(argv[1]);
  require(argc == 2 && std::from_chars(argv[1], end, elements).ptr == end && elements >= 1e3 &&
              elements <= 1e12,
          "usage: kernel_perf [ELEMENTS], from 1e3 to 1e12; each takes 22 bytes of the GPU");
  return static_cast<std::size_t>(elements);
}

}  // namespace
}  // namespace sw::perf

int main(int argc, char** argv) try {
  sw::perf::Bench bench;
  bench.elements = sw::perf::read_elements(argc, argv);
  sw_comm_config config;
  sw::perf::ok(sw_comm_config_init(&config, sizeof config));
  config.rank = 0;
  config.world_size = 1;
  config.device = SW_DEVICE_CUDA;
  sw::perf::ok(sw_comm_create(&config, &bench.handle));
  const std::unique_ptr<sw_comm, decltype(&sw_comm_destroy)> owner(bench.handle, sw_comm_destroy);
  sw::perf::print_kernels(bench);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel_perf: %s\n", error.what());
  return 1;
}
