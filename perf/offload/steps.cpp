// Whole optimizer steps, through the C API.
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "device/workers.hpp"
#include "perf/offload/measure.hpp"

namespace sw::perf {
namespace {

constexpr std::int32_t kUnits = 25;

// A bf16 model of equal units under AdamW with clipping.
class Job {
 public:
  Job(const Bench& bench, std::size_t elements, double ratio, bool on_disk = false)
      : gradient_(filled(bench, elements / kUnits, Tier::device)) {
    sw_model* model = nullptr;
    ok(sw_model_create(SW_AUTO, &model));
    const std::unique_ptr<sw_model, decltype(&sw_model_destroy)> owner(model, sw_model_destroy);
    const auto count = static_cast<std::int64_t>(elements / kUnits);
    for (std::int32_t i = 0; i < kUnits; ++i) {
      std::int32_t unit = 0;
      std::int32_t tensor = 0;
      ok(sw_model_add_unit(model, cat("block", i).c_str(), 0, &unit));
      ok(sw_model_add_tensor(model, unit, cat("weight", i).c_str(), SW_BFLOAT16, &count, 1, 0,
                             &tensor));
    }
    sw_optimizer_config config;
    ok(sw_optimizer_config_init(&config, sizeof config));
    config.stage = bench.stage;
    config.clip_norm = 1;
    config.offload_ratio = ratio;
    if (on_disk) config.disk_path = bench.disk_path.c_str();
    ok(sw_optimizer_create(bench.handle, model, &config, &optimizer_));
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { sw_optimizer_destroy(optimizer_); }

  // The library's part of a forward and a backward pass.
  void passes() const {
    for (const sw_pass pass : {SW_PASS_FORWARD, SW_PASS_BACKWARD}) {
      const bool backward = pass == SW_PASS_BACKWARD;
      ok(sw_optimizer_begin_pass(optimizer_, pass, SW_SYNC_NOW, nullptr));
      for (std::int32_t i = 0; i < kUnits; ++i) {
        const std::int32_t unit = backward ? kUnits - 1 - i : i;
        ok(sw_optimizer_enter(optimizer_, unit, nullptr));
        if (backward) {
          ok(sw_optimizer_add_gradient(optimizer_, unit, gradient_.data(), SW_FLOAT32, nullptr));
        }
        ok(sw_optimizer_leave(optimizer_, unit, nullptr));
      }
      ok(sw_optimizer_end_pass(optimizer_, nullptr));
    }
  }

  void step() const {
    sw_step_result result{};
    ok(sw_optimizer_step(optimizer_, &result, sizeof result, nullptr));
    require_state(result.skipped == 0 && result.grad_norm > 0, "a step had nothing to apply");
  }

  [[nodiscard]] Timed timed_step() const {
    return {[this] { step(); }, [this] { passes(); }};
  }

 private:
  Buffer gradient_;
  sw_optimizer* optimizer_ = nullptr;
};

double in_use(const Bench& bench, Tier tier) {
  return static_cast<double>((*bench.device().ledger())[tier].in_use());
}

double resident_bytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

void print_ratio(const Bench& bench, double ratio) {
  const Job job(bench, bench.elements, ratio);
  job.passes();
  job.step();
  const double device_mib = in_use(bench, Tier::device) / (1 << 20);
  const double host_mib = in_use(bench, Tier::host) / (1 << 20);

  Device& device = bench.device();
  Stream& stream = device.default_stream();
  const auto on_host = static_cast<std::size_t>(ratio * static_cast<double>(bench.elements));
  const AdamArrays host_arrays(bench, on_host, Tier::host);
  const AdamArrays device_arrays(bench, bench.elements - on_host, Tier::device);
  const Buffer weights = device.allocate(on_host * size_of(DType::bfloat16), Tier::device);
  const Buffer norm = device.allocate(sizeof(double), Tier::host);
  const auto cpu_part = [&] {
    device.workers().sum_squares(std::array{host_arrays.gradients()});
    device.workers().update(std::array{host_arrays.segment(true)});
  };
  const auto device_part = [&] {
    device.sum_squares(std::array{device_arrays.gradients()},
                       reinterpret_cast<double*>(norm.data()), stream);
    device.update(std::array{device_arrays.segment(true)}, stream);
  };
  const auto copies = [&] {
    if (on_host > 0)
      device.copy(host_arrays.segment(true).rounded, weights.data(), weights.size(), stream);
  };
  const auto seconds =
      median_seconds(bench, {job.timed_step(), {cpu_part}, {device_part}, {copies}});
  std::printf("%6.2f %11.1f %9.1f %9.2f %9.2f %10.2f %10.2f %13.2f\n", ratio, device_mib, host_mib,
              seconds[0] * 1e3, seconds[1] * 1e3, seconds[2] * 1e3, seconds[3] * 1e3,
              seconds[0] / std::max({seconds[1], seconds[2], seconds[3]}));
}

}  // namespace

void print_ratios(const Bench& bench) {
  std::printf("\n# A step of %zu bf16 parameters at stage %d, beside its three parts alone\n",
              bench.elements, bench.stage);
  std::printf("%6s %11s %9s %9s %9s %10s %10s %13s\n", "ratio", "device MiB", "host MiB", "step ms",
              "cpu ms", "device ms", "copies ms", "step/slowest");
  for (const double ratio : bench.ratios) print_ratio(bench, ratio);
}

void print_disk(const Bench& bench) {
  const Job on_disk(bench, bench.elements, 1, true);
  const Job in_memory(bench, bench.elements, 1);
  const std::size_t bytes = 3 * sizeof(float) * bench.elements;
  const auto seconds =
      median_seconds(bench, {on_disk.timed_step(), in_memory.timed_step(),
                             plain_disk_work(bench, bytes, 1), plain_disk_work(bench, bytes, 4)});
  const double plain = std::min(seconds[2], seconds[3]);
  std::printf(
      "\n# A step of %zu bf16 parameters with all state on disk, beside its two parts alone\n",
      bench.elements);
  std::printf("%9s %13s %17s %17s %13s\n", "step ms", "in memory ms", "I/O 1 thread ms",
              "I/O 4 threads ms", "step/slower");
  std::printf("%9.1f %13.1f %17.1f %17.1f %13.2f\n", seconds[0] * 1e3, seconds[1] * 1e3,
              seconds[2] * 1e3, seconds[3] * 1e3, seconds[0] / std::max(seconds[1], plain));
}

void print_scaling(const Bench& bench) {
  std::printf("\n# A fully offloaded step at stage %d, per element\n", bench.stage);
  std::printf("%12s %9s %13s %11s %15s\n", "elements", "step ns", "device bytes", "host bytes",
              "resident bytes");
  for (const std::size_t elements : bench.sizes()) {
    const double before = resident_bytes();
    const Job job(bench, elements, 1);
    const double seconds = median_seconds(bench, {job.timed_step()})[0];
    const auto count = static_cast<double>(elements);
    std::printf("%12zu %9.3f %13.2f %11.2f %15.2f\n", elements, seconds * 1e9 / count,
                in_use(bench, Tier::device) / count, in_use(bench, Tier::host) / count,
                (resident_bytes() - before) / count);
  }
}

}  // namespace sw::perf
