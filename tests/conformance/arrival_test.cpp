// Gradients that travel as they arrive, buffers for them, and the orders in which passes may come.
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

using Halves = std::vector<std::uint16_t>;

// Normal numbers of both signs over many binades, so that their sums round.
Halves arriving(int rank, int pass, int tensor, const TensorDef& def) {
  Halves bits(def.count);
  const int base = def.dtype == SW_BFLOAT16 ? 0x3800 : 0x2000;
  for (int64_t i = 0; i < def.count; ++i) {
    const auto key = static_cast<std::uint64_t>(((i * 8 + rank) * 8 + pass) * 64 + tensor);
    bits[i] = static_cast<std::uint16_t>(base + static_cast<int>(unit_noise(key) * 0xC00) +
                                         (unit_noise(~key) < 0.5F ? 0x8000 : 0));
  }
  return bits;
}

sw_optimizer_config with_wire(sw_optimizer_config config, sw_dtype wire) {
  config.reduce_dtype = wire;
  config.loss_scale = 1;
  return config;
}

// Drives an optimizer of 16-bit tensors, and follows the fp32 sums that its shards must equal.
class Feeder : public Trainer {
 public:
  Feeder(const Rank& rank, const Net& net, sw_optimizer_config config, sw_dtype wire = SW_AUTO)
      : Trainer(rank, net, with_wire(config, wire)), rank_(rank), net_(net) {
    for (const TensorDef& def : net.tensors) sums_.emplace_back(def.count);
    local_.assign(rank.size, sums_);
  }

  void forward() {
    std::vector<int> units(net_.units());
    std::iota(units.begin(), units.end(), 0);
    evaluate(units, SW_PASS_FORWARD);
  }

  // Goes through `sweeps` forward passes. As autograd does, it gives gradients in the last one.
  void backward(sw_sync sync = SW_SYNC_NOW, int sweeps = 1) {
    ok(sw_optimizer_begin_pass(get(), SW_PASS_BACKWARD, sync, stream()));
    while (sweeps-- > 0) sweep(sweeps == 0);
    ok(sw_optimizer_end_pass(get(), stream()));
    for (int rank = 0; rank < rank_.size; ++rank) follow(rank);
    ++pass_;
    if (sync == SW_SYNC_NOW) follow_reduction();
  }

  // A deferred pass that only the last rank makes.
  void defer_alone() {
    if (rank_.rank == rank_.size - 1) {
      ok(sw_optimizer_begin_pass(get(), SW_PASS_BACKWARD, SW_SYNC_DEFER, stream()));
      sweep(true);
      ok(sw_optimizer_end_pass(get(), stream()));
    }
    follow(rank_.size - 1);
    ++pass_;
  }

  // Returns the bytes sent since the last call, as a multiple of what all gradients take in 16
  // bits.
  double expect_sums() {
    ok(sw_reducer_finish(reducer(), stream()));
    ok(sw_stream_synchronize(stream()));
    follow_reduction();
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      for (const sw_tier tier : {SW_TIER_DEVICE, SW_TIER_HOST}) {
        sw_shard shard{};
        ok(sw_reducer_shard(reducer(), tensor, tier, &shard, nullptr));
        const Floats found = read_floats(rank_.comm, shard.data, shard.count);
        const float largest = net_.at(tensor).dtype == SW_BFLOAT16 ? 512 : 0.0625F;
        int wrong = 0;
        for (int64_t i = 0; i < shard.count; ++i) {
          wrong +=
              std::abs(found[i] - sums_[tensor][shard.begin + i]) <= tolerance * largest ? 0 : 1;
        }
        EXPECT_EQ(wrong, 0) << "tensor " << tensor << " after pass " << pass_;
      }
      std::ranges::fill(sums_[tensor], 0);
    }
    ok(sw_reducer_clear(reducer(), stream()));
    sw_memory_plan plan{};
    ok(sw_optimizer_get_plan(get(), &plan, sizeof plan));
    const int64_t sent = counter("gradient_bytes_sent");
    const int64_t more = sent - std::exchange(sent_, sent);
    return static_cast<double>(more) / static_cast<double>(plan.gradient_bytes_sent);
  }

  bool in_buffers = false;  // Writes gradients into the library's buffers.
  float tolerance = 0;      // As a share of the largest gradient.

 private:
  void sweep(bool gives) {
    if (net_.outer) ok(sw_optimizer_enter(get(), 0, stream()));
    if (net_.outer && gives) give_unit(0);
    for (int unit = net_.units() - 1; unit >= (net_.outer ? 1 : 0); --unit) {
      ok(sw_optimizer_enter(get(), unit, stream()));
      if (gives) give_unit(unit);
      ok(sw_optimizer_leave(get(), unit, stream()));
    }
    if (net_.outer) ok(sw_optimizer_leave(get(), 0, stream()));
  }

  void give_unit(int unit) {
    std::vector<int32_t> tensors;
    std::vector<const void*> gradients;
    std::vector<sw_dtype> types;
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      const TensorDef& def = net_.at(tensor);
      if (def.unit != unit) continue;
      void* data =
          memory_.emplace_back(rank_.comm, arriving(rank_.rank, pass_, tensor, def)).data();
      if (in_buffers) {
        const void* values = data;
        ok(sw_reducer_gradient_buffer(reducer(), tensor, def.dtype, &data, stream()));
        ok(sw_copy(rank_.comm, values, data, def.count * 2, stream()));
      }
      tensors.push_back(tensor);
      gradients.push_back(data);
      types.push_back(def.dtype);
    }
    ok(sw_reducer_add_gradients(reducer(), tensors.data(), gradients.data(), types.data(),
                                static_cast<int32_t>(tensors.size()), stream()));
  }

  void follow(int rank) {
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      const TensorDef& def = net_.at(tensor);
      const Floats values = to_floats(arriving(rank, pass_, tensor, def), def.dtype);
      for (int64_t i = 0; i < def.count; ++i) local_[rank][tensor][i] += values[i];
    }
  }

  void follow_reduction() {
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      for (int64_t i = 0; i < net_.at(tensor).count; ++i) {
        float sum = 0;
        for (std::vector<Floats>& own : local_) sum += std::exchange(own[tensor][i], 0);
        sums_[tensor][i] += sum / static_cast<float>(rank_.size);
      }
    }
  }

  Rank rank_;
  Net net_;
  std::vector<Floats> sums_;
  std::vector<std::vector<Floats>> local_;  // For each rank.
  std::deque<DeviceArray<std::uint16_t>> memory_;
  int pass_ = 0;
  int64_t sent_ = 0;
};

// An outer unit, a large one at each end, and blocks with both 16-bit types.
Net uneven_net() {
  Net net{{{0, 77, SW_BFLOAT16}, {1, 9001, SW_BFLOAT16}}, true};
  for (int unit = 2; unit < 8; ++unit) {
    net.tensors.insert(
        net.tensors.end(),
        {{unit, 1001, SW_BFLOAT16}, {unit, 300, SW_FLOAT16}, {unit, 3, SW_BFLOAT16}});
  }
  net.tensors.push_back({8, 9001, SW_FLOAT16});
  return net;
}

// NCCL sums fp32 in an order of its own.
float wide_tolerance() { return test_device() == SW_DEVICE_CUDA ? 1e-6F : 0; }

class Arrival : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Arrival, testing::Values(1, 2, 3, 4),
                         testing::PrintToStringParamName());

TEST_P(Arrival, HalfTheBytesGiveTheBitsOfSumsInFloat32) {
  run_ranks(GetParam(), [](const Rank& rank) {
    for (const auto& [stage, ratio] : {std::pair{2, 0.0}, {3, 0.0}, {3, 0.6}}) {
      Feeder feeder(rank, uneven_net(), config_for(stage, ratio));
      for (const int passes : {1, 3}) {
        for (int pass = 0; pass < passes; ++pass) {
          feeder.in_buffers = pass == 1;
          feeder.forward();
          feeder.backward();
        }
        const double sent = feeder.expect_sums();
        EXPECT_TRUE(rank.size == 1 || sent == passes) << sent;
      }
      EXPECT_EQ(feeder.counter("spill_bytes"), 0);

      sw_optimizer_config wide = config_for(stage, ratio);
      sw_memory_plan plan{};
      ok(sw_plan_memory(describe(uneven_net()).get(), &wide, rank.size, &plan, sizeof plan));
      EXPECT_EQ(feeder.counter("gradient_bytes_sent"), 4 * plan.gradient_bytes_sent / 2);
    }
  });
}

TEST_P(Arrival, SumsOverDeferredPassesTravelAsFloat32) {
  run_ranks(GetParam(), [](const Rank& rank) {
    for (const int stage : {1, 2}) {
      Feeder feeder(rank, uneven_net(), config_for(stage));
      feeder.tolerance = wide_tolerance();
      const auto expect_sent = [&](double times) {
        const double sent = feeder.expect_sums();
        EXPECT_TRUE(rank.size == 1 || sent == times) << sent << " at stage " << stage;
      };
      feeder.forward();
      feeder.backward(SW_SYNC_DEFER);
      expect_sent(stage == 1 ? 1 : 2);
      feeder.backward();
      expect_sent(1);
      feeder.in_buffers = true;
      for (const sw_sync last : {SW_SYNC_NOW, SW_SYNC_DEFER}) {
        feeder.defer_alone();
        feeder.backward(last);
        expect_sent(2);
      }
    }
  });
}

// Lends each buffer memory of its own, and spoils it when it comes back.
struct Lender {
  sw_comm* comm;
  sw_stream* stream = nullptr;
  std::map<int32_t, DeviceArray<float>> memory{};
  DeviceArray<float> spoilt{comm, Floats(kMost, NAN)};
  std::vector<int32_t> lent{};
  std::vector<int32_t> returned{};
  static constexpr int64_t kMost = 10000;

  sw_gather_memory callbacks() {
    for (int32_t buffer = 0; buffer < 15; ++buffer) memory.try_emplace(buffer, comm, Floats(kMost));
    const auto acquire = [](void* user, int32_t buffer, int64_t /*bytes*/) -> void* {
      auto& self = *static_cast<Lender*>(user);
      self.lent.push_back(buffer);
      return self.memory.at(buffer).data();
    };
    const auto release = [](void* user, int32_t buffer, void* /*data*/) {
      auto& self = *static_cast<Lender*>(user);
      std::erase(self.lent, buffer);
      self.returned.push_back(buffer);
    };
    return {acquire, release, this};
  }
  void spoil() {
    for (const int32_t buffer : std::exchange(returned, {})) {
      ok(sw_copy(comm, spoilt.data(), memory.at(buffer).data(), kMost * 4, stream));
    }
  }
};

TEST_P(Arrival, GradientShardsHoldTheCallersMemoryOnlyUntilTheyAreCleared) {
  run_ranks(GetParam(), [](const Rank& rank) {
    for (const double ratio : {0.0, 0.5}) {
      Lender lender{rank.comm};
      Feeder plain(rank, uneven_net(), config_for(3, ratio));
      sw_optimizer_config config = config_for(3, ratio);
      config.gradient_memory = lender.callbacks();
      {
        Feeder feeder(rank, uneven_net(), config);
        lender.stream = feeder.stream();
        EXPECT_EQ(feeder.counter("state_bytes"), plain.counter("state_bytes"));
        EXPECT_LT(feeder.counter("device_bytes"), plain.counter("device_bytes"));
        for (Feeder* each : {&plain, &feeder}) {
          for (int step = 0; step < 3; ++step) {
            each->backward();
            EXPECT_EQ(lender.lent.empty(), each == &plain);
            ok(step == 1 ? sw_reducer_clear(each->reducer(), each->stream())
                         : sw_optimizer_step(each->get(), nullptr, 0, each->stream()));
            EXPECT_TRUE(lender.lent.empty());
            lender.spoil();
            ok(sw_barrier(rank.comm, each->stream()));  // It follows every reduction.
            ok(sw_stream_synchronize(each->stream()));
            EXPECT_TRUE(each == &plain || std::isnan(lender.memory.at(0).read().front()));
          }
        }
        EXPECT_EQ(feeder.bits(), plain.bits());
        feeder.backward();
      }
      EXPECT_TRUE(lender.lent.empty());
    }
  });
}

TEST(Arrivals, ASecondGradientAndOneOfAnotherTypeAreNotRounded) {
  run_ranks(2, [](const Rank& rank) {
    for (const int stage : {1, 3}) {
      sw_optimizer_config config = config_for(stage);
      config.reduce_dtype = SW_AUTO;
      const Trainer trainer(rank, chain({128, 128}, SW_BFLOAT16), config);
      const DeviceArray<std::uint16_t> large(rank.comm, Halves(128, 0x4380));
      const DeviceArray<std::uint16_t> one(rank.comm, Halves(128, 0x3F80));
      const DeviceArray<float> fine(rank.comm, Floats(128, 1.001F));
      const std::array<int32_t, 4> tensors{0, 0, 0, 1};
      const std::array<const void*, 4> data{large.data(), one.data(), one.data(), fine.data()};
      const std::array<sw_dtype, 4> types{SW_BFLOAT16, SW_BFLOAT16, SW_BFLOAT16, SW_FLOAT32};
      ok(sw_optimizer_begin_pass(trainer.get(), SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
      ok(sw_reducer_add_gradients(trainer.reducer(), tensors.data(), data.data(), types.data(),
                                  3 + rank.rank, nullptr));
      ok(sw_optimizer_end_pass(trainer.get(), nullptr));
      ok(sw_reducer_finish(trainer.reducer(), nullptr));
      for (const auto& [tensor, sum] : {std::pair{0, 258.0F}, {1, 1.001F / 2}}) {
        sw_shard shard{};
        ok(sw_reducer_shard(trainer.reducer(), tensor, SW_TIER_DEVICE, &shard, nullptr));
        EXPECT_EQ(read_floats(rank.comm, shard.data, shard.count), Floats(64, sum));
      }
    }
  });
}

TEST(Arrivals, AGradientBufferLastsUntilItIsAddedOrItsUnitIsLeft) {
  run_ranks(1, [](const Rank& rank) {
    const Trainer trainer(rank, chain({64, 64}), config_for(2));
    sw_reducer* reducer = trainer.reducer();
    const DeviceArray<float> ones(rank.comm, Floats(64, 1));
    void* data = nullptr;
    const auto lend = [&] {
      return sw_reducer_gradient_buffer(reducer, 1, SW_FLOAT32, &data, nullptr);
    };
    const auto add = [&](const void* gradient) {
      return sw_reducer_add_gradient(reducer, 1, gradient, SW_FLOAT32, nullptr);
    };
    EXPECT_FAILS(lend(), SW_ERROR_STATE, "outside a backward pass");
    ok(sw_reducer_begin_pass(reducer, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
    EXPECT_FAILS(lend(), SW_ERROR_STATE, "entered");
    ok(sw_reducer_enter(reducer, 1));
    ok(lend());
    ok(sw_copy(rank.comm, ones.data(), data, 256, nullptr));
    EXPECT_FAILS(lend(), SW_ERROR_STATE, "has not been added");
    EXPECT_FAILS(add(ones.data()), SW_ERROR_ARGUMENT, "another is given");
    ok(sw_reducer_leave(reducer, 1, nullptr));
    EXPECT_FAILS(add(data), SW_ERROR_STATE, "lent only until");

    const std::array<int32_t, 2> tensors{0, 2};
    const std::array<const void*, 2> both{ones.data(), ones.data()};
    const std::array<sw_dtype, 2> types{SW_FLOAT32, SW_FLOAT32};
    EXPECT_FAILS(
        sw_reducer_add_gradients(reducer, tensors.data(), both.data(), types.data(), 2, nullptr),
        SW_ERROR_ARGUMENT, "no tensor 2");
    ok(sw_reducer_end_pass(reducer, nullptr));
    ok(sw_reducer_finish(reducer, nullptr));
    for (const int32_t tensor : {0, 1}) {
      sw_shard shard{};
      int32_t used = 0;
      ok(sw_reducer_shard(reducer, tensor, SW_TIER_DEVICE, &shard, &used));
      EXPECT_EQ(read_floats(rank.comm, shard.data, shard.count), Floats(64, 0));
      EXPECT_EQ(used, 0);
    }
  });
}

TEST(Arrivals, PipelinesAndJoinedLossesSpillNoGradientAndSendEachOnce) {
  run_ranks(2, [](const Rank& rank) {
    for (const int stage : {2, 3}) {
      Feeder pipeline(rank, uneven_net(), config_for(stage));
      for (const char pass : std::string_view("FFFBFBFBBB")) {
        pass == 'F' ? pipeline.forward() : pipeline.backward();
      }
      EXPECT_EQ(pipeline.expect_sums(), 5);

      Feeder joined(rank, uneven_net(), config_for(stage));
      for (int step = 0; step < 2; ++step) {
        joined.forward();
        joined.forward();
        joined.backward(SW_SYNC_NOW, 2);
        EXPECT_EQ(joined.expect_sums(), 1);
      }
      for (const Feeder* feeder : {&pipeline, &joined}) {
        int64_t spill = -1;
        ok(sw_reducer_counter(feeder->reducer(), "spill_bytes", &spill));
        EXPECT_EQ(spill, 0);
      }
    }
  });
}

TEST(Arrivals, LargeUnitsThatBackwardTakesInAnotherOrderDoNotSpill) {
  run_ranks(1, [](const Rank& rank) {
    const DeviceArray<float> ones(rank.comm, Floats(9000, 1));
    for (const sw_dtype wire : {sw_dtype{SW_AUTO}, sw_dtype{SW_FLOAT32}}) {
      Trainer trainer(rank, chain({64, 64, 64, 9000, 9000}), with_wire(config_for(2), wire));
      trainer.evaluate({0, 1, 2, 3, 4}, SW_PASS_FORWARD);
      ok(sw_stream_synchronize(trainer.stream()));
      ok(sw_optimizer_begin_pass(trainer.get(), SW_PASS_BACKWARD, SW_SYNC_NOW, nullptr));
      for (const int32_t unit : {4, 3}) ok(sw_optimizer_enter(trainer.get(), unit, nullptr));
      for (const int32_t unit : {3, 4}) {
        ok(sw_optimizer_add_gradient(trainer.get(), unit, ones.data(), SW_FLOAT32, nullptr));
        ok(sw_optimizer_leave(trainer.get(), unit, nullptr));
      }
      ok(sw_optimizer_end_pass(trainer.get(), nullptr));
      EXPECT_EQ(trainer.counter("spill_bytes"), 0);
    }
  });
}

TEST(Arrivals, AChangeOfHabitCostsOnePassAndNoGradient) {
  run_ranks(2, [](const Rank& rank) {
    Feeder feeder(rank, uneven_net(), config_for(3), SW_FLOAT32);
    feeder.tolerance = wide_tolerance();
    const auto pipeline = [&] {
      for (const char pass : std::string_view("FFBB")) {
        pass == 'F' ? feeder.forward() : feeder.backward();
      }
      EXPECT_EQ(feeder.expect_sums(), 2);
      int64_t spill = 0;
      ok(sw_reducer_counter(feeder.reducer(), "spill_bytes", &spill));
      return spill;
    };
    const auto joined = [&] {
      feeder.forward();
      feeder.forward();
      feeder.backward(SW_SYNC_NOW, 2);
      return feeder.expect_sums();
    };
    EXPECT_GT(pipeline(), 0);
    EXPECT_EQ(pipeline(), 0);
    EXPECT_EQ(joined(), 2);
    pipeline();
    EXPECT_EQ(joined(), 1);
  });
}

}  // namespace
}  // namespace sw::test
