#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "support/ranks.hpp"

namespace sw::test {

struct Plan {
  int stage = 3;
  sw_dtype type = SW_BFLOAT16;
  double offload_ratio = 0;
  bool offload_params = false;
};

inline constexpr std::array kPlans{Plan{3, SW_BFLOAT16}, Plan{3, SW_FLOAT32, 0.5},
                                   Plan{3, SW_BFLOAT16, 0.5, true}, Plan{2, SW_BFLOAT16, 1},
                                   Plan{1, SW_FLOAT32}};

// Each gradient is the weight itself, read on the caller's stream, and SGD's rate is one half. So a
// step halves every weight exactly, unless some work has run out of order.
class Halving {
 public:
  static constexpr int kUnits = 5;
  static constexpr int64_t kElements = 20011;

  Halving(const Rank& self, const Plan& plan)
      : comm_(self.comm), type_(plan.type), sink_(self.comm, std::vector<float>(kElements)) {
    sw_model* model = nullptr;
    ok(sw_model_create(SW_AUTO, &model));
    for (int32_t i = 0, id = 0; i < kUnits; ++i) {
      const std::string name = "layer" + std::to_string(i);
      ok(sw_model_add_unit(model, name.c_str(), 0, &id));
      ok(sw_model_add_tensor(model, i, name.c_str(), type_, &kElements, 1, 0, &id));
    }
    sw_optimizer_config config;
    ok(sw_optimizer_config_init(&config, sizeof config));
    config.stage = plan.stage;
    config.algorithm = SW_SGD;
    config.keep_bytes = 0;
    config.bucket_bytes = 1;
    config.offload_ratio = plan.offload_ratio;
    config.offload_params = plan.offload_params ? 1 : 0;
    const sw_status created = sw_optimizer_create(comm_, model, &config, &optimizer_);
    sw_model_destroy(model);
    ok(created);

    sw_group_settings settings;
    ok(sw_group_settings_init(&settings, sizeof settings));
    settings.lr = 0.5;
    ok(sw_optimizer_set_group(optimizer_, 0, &settings));
    ok(sw_optimizer_partition(optimizer_, &partition_));
    ok(sw_stream_create(comm_, &stream_));
    for (int i = 0; i < kUnits; ++i) {
      ok(sw_partition_write(partition_, i, 0, kElements, weights(i).data(), SW_FLOAT32, stream_));
    }
  }
  Halving(const Halving&) = delete;
  Halving& operator=(const Halving&) = delete;
  ~Halving() {
    sw_optimizer_destroy(optimizer_);
    sw_stream_destroy(stream_);
  }

  void forward_and_backward() {
    for (const sw_pass pass : {SW_PASS_FORWARD, SW_PASS_BACKWARD}) {
      ok(sw_optimizer_begin_pass(optimizer_, pass, SW_SYNC_DEFAULT, stream_));
      for (int i = 0; i < kUnits; ++i) {
        const int unit = pass == SW_PASS_FORWARD ? i : kUnits - 1 - i;
        void* whole = nullptr;
        ok(sw_optimizer_enter(optimizer_, unit, stream_));
        ok(sw_partition_data(partition_, unit, &whole));
        ok(pass == SW_PASS_FORWARD
               ? sw_copy(comm_, whole, sink_.data(), kElements * width(), stream_)
               : sw_optimizer_add_gradient(optimizer_, unit, whole, type_, stream_));
        ok(sw_optimizer_leave(optimizer_, unit, stream_));
      }
      ok(sw_optimizer_end_pass(optimizer_, stream_));
    }
  }

  void step() {
    ok(sw_optimizer_step(optimizer_, nullptr, 0, stream_));
    scale_ /= 2;
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      forward_and_backward();
      step();
    }
  }

  [[nodiscard]] sw_partition* partition() const { return partition_; }
  void destroy_optimizer() { ok(sw_optimizer_destroy(std::exchange(optimizer_, nullptr))); }

  void expect_halved() const {
    for (int unit = 0; unit < kUnits; ++unit) {
      std::vector<std::byte> bytes(kElements * width());
      ok(sw_partition_read(partition_, unit, bytes.data(), stream_));
      std::vector<float> got(kElements);
      for (int64_t i = 0; i < kElements; ++i) {  // A bfloat16 is the high half of a float.
        std::memcpy(reinterpret_cast<char*>(&got[i]) + 4 - width(), &bytes[i * width()], width());
      }
      EXPECT_TRUE(got == weights(unit)) << "unit " << unit;
    }
  }

 private:
  [[nodiscard]] int64_t width() const { return type_ == SW_FLOAT32 ? 4 : 2; }
  [[nodiscard]] std::vector<float> weights(int unit) const {
    std::vector<float> values(kElements);
    for (int i = 0; i < kElements; ++i) values[i] = static_cast<float>(i % 61 + unit + 1) * scale_;
    return values;
  }

  sw_comm* comm_;
  sw_dtype type_;
  DeviceArray<float> sink_;
  float scale_ = 1;
  sw_optimizer* optimizer_ = nullptr;
  sw_partition* partition_ = nullptr;
  sw_stream* stream_ = nullptr;
};

}  // namespace sw::test
