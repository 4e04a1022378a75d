// Ranks that take different paths through a model, or make different passes.
#include <cmath>
#include <random>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

// A call of a unit, and the calls inside it.
struct Use {
  int unit;
  std::vector<Use> inside{};
  bool recomputed = false;
  bool lends = false;  // Backward writes a gradient into a buffer that it takes before the others.
};

struct Batch {
  std::vector<Use> uses;
  sw_pass pass = SW_PASS_FORWARD;
  bool differentiated = true;
  sw_sync sync = SW_SYNC_DEFAULT;
};

// A rank's batches in one step.
using Plan = std::function<std::vector<Batch>(int step, int rank)>;

// Each use of a tensor has its weights as forward saw them, plus those that backward sees, for a
// gradient. So under SGD a step scales each tensor by a number that follows from its uses. Nothing
// in a pass waits on the host, so a missing stream wait shows.
class Walker {
 public:
  Walker(const Rank& self, Net net, sw_optimizer_config config)
      : self_(self),
        net_(std::move(net)),
        offsets_(net_.offsets()),
        scales_(net_.units(), 1),
        seen_(self.comm, Floats(offsets_.back())),
        stream_(make_stream(self.comm)) {
    config.algorithm = SW_SGD;
    sw_optimizer* made = nullptr;
    ok(sw_optimizer_create(self.comm, describe(net_).get(), &config, &made));
    optimizer_.reset(made);
    write_initial_weights(partition(), net_);
    const sw_group_settings settings = settings_for(kRate);
    ok(sw_optimizer_set_group(made, 0, &settings));
  }

  [[nodiscard]] sw_optimizer* get() const { return optimizer_.get(); }
  [[nodiscard]] sw_partition* partition() const { return partition_of(get()); }
  [[nodiscard]] sw_stream* stream() const { return stream_.get(); }
  [[nodiscard]] int64_t counter(const char* key) const { return counter_of(get(), key); }

  void run(const Batch& batch) {
    ok(sw_optimizer_begin_pass(get(), batch.pass, SW_SYNC_DEFAULT, stream()));
    for (const Use& use : batch.uses) forward(use);
    ok(sw_optimizer_end_pass(get(), stream()));
    if (batch.pass != SW_PASS_FORWARD || !batch.differentiated) return;
    ok(sw_optimizer_begin_pass(get(), SW_PASS_BACKWARD, batch.sync, stream()));
    backward(batch.uses);
    ok(sw_optimizer_end_pass(get(), stream()));
  }

  void train(int steps, const Plan& plan) {
    for (const int end = step_ + steps; step_ < end; ++step_) {
      for (const Batch& batch : plan(step_, self_.rank)) run(batch);
      ok(sw_optimizer_step(get(), nullptr, 0, stream()));
      std::vector<int> uses(scales_.size());
      for (int rank = 0; rank < self_.size; ++rank) {
        for (const Batch& batch : plan(step_, rank)) {
          if (batch.pass == SW_PASS_FORWARD && batch.differentiated) tally(batch.uses, uses);
        }
      }
      for (std::size_t unit = 0; unit < uses.size(); ++unit) {
        scales_[unit] *= 1 - kRate * 2 * uses[unit] / self_.size;
      }
    }
  }

  void expect_right_weights() const {
    ok(sw_stream_synchronize(stream()));
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      const TensorDef& def = net_.at(tensor);
      const Floats found = read_tensor(partition(), net_, tensor);
      const Floats first = initial_weights(tensor, def.count);
      for (std::size_t i = 0; i < found.size(); ++i) {
        // One use more or less is 2 * kRate / W of the weight.
        const double expected = first[i] * scales_[def.unit];
        const double error = def.dtype == SW_FLOAT32 ? 1e-5 : 0.9e-2;
        ASSERT_NEAR(found[i], expected, std::abs(expected) * error) << tensor << "[" << i << "]";
      }
    }
  }

 private:
  static constexpr double kRate = 0.03;

  static void tally(const std::vector<Use>& uses, std::vector<int>& counts) {
    for (const Use& use : uses) {
      ++counts[use.unit];
      tally(use.inside, counts);
    }
  }

  void each_tensor(int unit, const std::function<void(int, const TensorDef&, void*)>& visit) const {
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      if (net_.at(tensor).unit != unit) continue;
      void* whole = nullptr;
      ok(sw_partition_data(partition(), tensor, &whole));
      visit(tensor, net_.at(tensor), whole);
    }
  }

  void copy(const TensorDef& def, const void* from, void* to) const {
    ok(sw_copy(self_.comm, from, to, def.count * width_of(def.dtype), stream()));
  }

  // It reads the weights after the calls inside it, which must have left them whole.
  void forward(const Use& use, bool recomputes = false) {
    ok((recomputes ? sw_optimizer_begin_recompute : sw_optimizer_enter)(get(), use.unit, stream()));
    for (const Use& inner : use.inside) forward(inner, recomputes);
    each_tensor(use.unit, [&](int tensor, const TensorDef& def, void* whole) {
      copy(def, whole, seen_.data() + offsets_[tensor]);
    });
    ok((recomputes ? sw_optimizer_end_recompute : sw_optimizer_leave)(get(), use.unit, stream()));
  }

  void backward(const std::vector<Use>& uses) {
    for (auto use = uses.rbegin(); use != uses.rend(); ++use) {
      if (use->recomputed) forward(*use, true);
      ok(sw_optimizer_enter(get(), use->unit, stream()));
      std::vector<void*> lent(net_.size());
      each_tensor(use->unit, [&](int tensor, const TensorDef& def, void*) {
        if (!use->lends) return;
        ok(sw_reducer_gradient_buffer(reducer_of(get()), tensor, def.dtype, &lent[tensor],
                                      stream()));
      });
      backward(use->inside);
      each_tensor(use->unit, [&](int tensor, const TensorDef& def, void* whole) {
        if (use->lends) copy(def, whole, lent[tensor]);
        for (const void* gradient : {use->lends ? lent[tensor] : whole,
                                     static_cast<void*>(seen_.data() + offsets_[tensor])}) {
          ok(sw_optimizer_add_gradient(get(), tensor, gradient, def.dtype, stream()));
        }
      });
      ok(sw_optimizer_leave(get(), use->unit, stream()));
    }
  }

  Rank self_;
  Net net_;
  std::vector<int64_t> offsets_;
  std::vector<double> scales_;
  int step_ = 0;
  DeviceArray<float> seen_;
  Owned<sw_stream> stream_;
  Owned<sw_optimizer> optimizer_{nullptr, sw_optimizer_destroy};
};

Batch through(const std::vector<int>& units, sw_pass pass = SW_PASS_FORWARD) {
  Batch batch{{}, pass};
  for (const int unit : units) batch.uses.push_back({unit});
  return batch;
}

int below(std::mt19937& random, int end) { return static_cast<int>(random() % end); }

// Mostly the model's own order, so that records both hold and fail.
std::vector<Use> random_uses(std::mt19937& random, int units) {
  std::vector<Use> uses;
  const int oddness = below(random, 4);
  for (int unit = 0; unit < units; ++unit) {
    if (below(random, 8) < oddness) continue;
    Use use{below(random, 8) < oddness ? below(random, units) : unit};
    if (below(random, 8) < oddness) {
      use.inside.push_back({(use.unit + 1 + below(random, units - 1)) % units});
    }
    use.recomputed = below(random, 8) < oddness;
    use.lends = below(random, 2) == 0;
    uses.push_back(use);
  }
  return uses;
}

Plan random_plan(int seed, int units) {
  return [=](int step, int rank) {
    std::mt19937 random(static_cast<unsigned>((seed * 100 + step) * 10 + rank));
    std::vector<Batch> batches(below(random, 3) == 0 ? below(random, 4) : 1);
    for (Batch& batch : batches) {
      batch = {random_uses(random, units),
               below(random, 6) == 0 ? SW_PASS_EVALUATE : SW_PASS_FORWARD, below(random, 8) != 0,
               below(random, 4) == 0 ? below(random, 3) : SW_SYNC_DEFAULT};
    }
    return batches;
  };
}

// Those of the host channel, in which no data of the model moves.
int64_t control_calls(const Rank& self) {
  return counter_of(self.comm, "calls") - counter_of(self.comm, "collectives");
}

class Paths : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Paths, testing::Values(2, 3, 4), testing::PrintToStringParamName());

// SHARDWIRE_TEST_SEEDS=1000 explores further.
TEST_P(Paths, ThatAreRandomOnEachRankTrainAsOneProcessWould) {
  const char* asked = std::getenv("SHARDWIRE_TEST_SEEDS");
  const int seeds = asked == nullptr ? 6 : std::stoi(asked);
  run_ranks(GetParam(), [&](const Rank& self) {
    for (int seed = self.size * seeds; seed < (self.size + 1) * seeds; ++seed) {
      SCOPED_TRACE(seed);
      std::mt19937 random(seed);
      sw_optimizer_config config =
          config_for(seed % 6 < 4 ? 3 : seed % 6 - 3, below(random, 3) * 0.5);
      config.keep_bytes = below(random, 2) * 256;
      config.prefetch_bytes = std::array<int64_t, 3>{0, SW_AUTO, 1 << 20}.at(below(random, 3));
      config.bucket_bytes = below(random, 2) == 0 ? 1 : 2000;
      config.reduce_dtype = SW_AUTO;
      config.overlap = below(random, 4) != 0;
      config.offload_params = config.stage == 3 && below(random, 4) == 0;
      Net net = chain({301, 1, 257, 5, 130}, below(random, 2) == 0 ? SW_FLOAT32 : SW_BFLOAT16);
      net.tensors.push_back({2, 7, SW_FLOAT32});
      if (net.at(0).dtype != SW_FLOAT32) net.tensors.back().dtype = SW_BFLOAT16;
      Walker walker(self, net, config);
      walker.train(4, random_plan(seed, net.units()));
      walker.expect_right_weights();
    }
  });
}

TEST(Paths, ThatDropLayersStayWithinThePlanAndArePrefetched) {
  constexpr int kLayers = 12;
  run_ranks(3, [](const Rank& self) {
    for (const bool alike : {false, true}) {
      sw_optimizer_config config = config_for(3);
      config.prefetch_bytes = config.bucket_bytes = 4096;
      Walker walker(self, chain(std::vector<int64_t>(kLayers, 960)), config);
      walker.train(16, [&](int step, int rank) {
        std::mt19937 random(step * 10 + (alike ? 0 : rank));
        std::vector<int> kept;
        for (int layer = 0; layer < kLayers; ++layer) {
          if (below(random, 10) != 0) kept.push_back(layer);
        }
        return std::vector{through(kept)};
      });
      EXPECT_LE(walker.counter("gathered_bytes_peak"), 2 * 4096);
      EXPECT_EQ(walker.counter("spill_bytes"), 0);
      EXPECT_GE(walker.counter("prefetch_hits"), 4 * walker.counter("prefetch_misses"));
      walker.expect_right_weights();
    }
  });
}

TEST(Paths, InOppositeOrdersSendNoGradientTwiceOnceTheyAreKnown) {
  run_ranks(2, [](const Rank& self) {
    Walker walker(self, chain({100, 200, 300, 400}), config_for(3));
    const Plan plan = [](int, int rank) {
      return std::vector{rank == 0 ? through({0, 1, 2, 3}) : through({3, 2, 1, 0})};
    };
    walker.train(2, plan);
    const int64_t late = walker.counter("spilled_units");
    walker.train(2, plan);
    EXPECT_EQ(walker.counter("spilled_units"), late);
    walker.expect_right_weights();
  });
}

TEST(Paths, ARankThatFollowsOthersPastAUnitKeepsItsWeightsAndItsLentBuffers) {
  run_ranks(2, [](const Rank& self) {
    sw_optimizer_config config = config_for(3);
    config.prefetch_bytes = 0;
    config.bucket_bytes = 1;
    Walker walker(self, chain({100, 200, 300}), config);
    // Forward says nothing of the recomputation, and the others enter its outer unit once more.
    walker.train(3, [](int step, int rank) {
      Batch batch = through({1, 0, 1});
      batch.uses[2].lends = true;
      if (rank == 1 && step > 0) batch.uses[2].inside = {{.unit = 2, .recomputed = true}};
      return std::vector{batch};
    });
    walker.expect_right_weights();
  });
}

TEST(Paths, ThatAreTheSameCostOneHostRoundInEachPass) {
  run_ranks(2, [](const Rank& self) {
    Walker walker(self, chain({100, 200, 300}), config_for(3));
    const auto rounds_of = [&](const Batch& batch) {
      int64_t before = 0;
      for (int time = 0; time < 3; ++time) {
        before = control_calls(self);
        walker.run(batch);
      }
      return control_calls(self) - before;
    };
    EXPECT_EQ(rounds_of(through({0, 1, 2}, SW_PASS_EVALUATE)), 1);
    EXPECT_EQ(rounds_of({through({0, 1, 2}).uses, SW_PASS_FORWARD, true, SW_SYNC_DEFER}), 2);
    // A pass that reduces has another, in which ranks compare their late gradients.
    EXPECT_EQ(rounds_of(through({0, 1, 2})), 3);
    const int64_t before = control_calls(self);
    ok(sw_optimizer_step(walker.get(), nullptr, 0, walker.stream()));
    EXPECT_EQ(control_calls(self) - before, 2);
  });
}

TEST(Paths, ThatAreTheSameMayBeToldToThePartitionAndTheReducerApart) {
  run_ranks(2, [](const Rank& self) {
    Trainer job(self, chain({100, 200}), config_for(3));
    const DeviceArray<float> ones(self.comm, Floats(200, 1));
    sw_partition* const weights = job.partition();
    sw_reducer* const gradients = job.reducer();
    for (int way = 0; way < 8; ++way) {
      const auto either = [&](int bit, auto together, auto first, auto second) {
        if ((way & bit) != 0) return ok(together());
        ok(first());
        ok(second());
      };
      sw_stream* const on = job.stream();
      for (const sw_pass pass : {SW_PASS_FORWARD, SW_PASS_BACKWARD}) {
        either(
            1, [&] { return sw_optimizer_begin_pass(job.get(), pass, SW_SYNC_NOW, on); },
            [&] { return sw_prefetch_begin_pass(weights, pass, on); },
            [&] { return sw_reducer_begin_pass(gradients, pass, SW_SYNC_NOW, on); });
        for (const int unit : pass == SW_PASS_FORWARD ? std::array{0, 1} : std::array{1, 0}) {
          either(
              2, [&] { return sw_optimizer_enter(job.get(), unit, on); },
              [&] { return sw_prefetch_enter(weights, unit, on); },
              [&] { return sw_reducer_enter(gradients, unit); });
          if (pass == SW_PASS_BACKWARD) {
            ok(sw_optimizer_add_gradient(job.get(), unit, ones.data(), SW_FLOAT32, on));
          }
          either(
              4, [&] { return sw_optimizer_leave(job.get(), unit, on); },
              [&] { return sw_reducer_leave(gradients, unit, on); },
              [&] { return sw_prefetch_leave(weights, unit, on); });
        }
        either(
            2, [&] { return sw_optimizer_end_pass(job.get(), on); },
            [&] { return sw_reducer_end_pass(gradients, on); },
            [&] { return sw_prefetch_end_pass(weights, on); });
      }
      sw_step_result result{};
      ok(sw_optimizer_step(job.get(), &result, sizeof result, on));
      EXPECT_NEAR(result.grad_norm, std::sqrt(300), 1e-4) << way;
      EXPECT_EQ(job.counter("gathered_bytes"), 0) << way;
      EXPECT_EQ(job.counter("spilled_units"), 0) << way;
    }
  });
}

TEST(Paths, AJoinLetsRanksMeetAfterDifferentNumbersOfPasses) {
  run_ranks(3, [](const Rank& self) {
    Walker walker(self, chain({100, 200}), config_for(3));
    for (const sw_join until : {SW_JOIN_ALL, SW_JOIN_FORWARD}) {
      for (int pass = 0; pass < 2 * self.rank; ++pass)
        walker.run(through({0, 1}, SW_PASS_EVALUATE));
      ok(sw_prefetch_join(walker.partition(), until, walker.stream()));
      ok(sw_barrier(self.comm, nullptr));
    }
    // One rank's forward join ends once the others want to reduce, so it can still take part.
    if (self.rank == 1) {
      walker.run(through({1}, SW_PASS_EVALUATE));
      ok(sw_prefetch_join(walker.partition(), SW_JOIN_FORWARD, walker.stream()));
    }
    walker.train(1, [](int, int) { return std::vector{through({0, 1})}; });
    sw_phase phase{};
    if (self.rank == 0) walker.run({through({0}).uses, SW_PASS_FORWARD, true, SW_SYNC_DEFER});
    ok(sw_prefetch_join(walker.partition(), SW_JOIN_ALL, walker.stream()));
    ok(sw_optimizer_get_phase(walker.get(), &phase, sizeof phase));
    EXPECT_EQ(phase.backward_passes, 1);
    walker.expect_right_weights();
  });
}

TEST(Paths, AStepTakesPartInThePassesOfAnotherModelOnItsCommunicator) {
  run_ranks(2, [](const Rank& self) {
    Walker teacher(self, chain({100, 200}), config_for(3));
    Walker student(self, chain({100, 200}), config_for(3));
    for (int step = 0; step < 3; ++step) {
      if (self.rank == 0) teacher.run(through({0, 1}, SW_PASS_EVALUATE));
      student.train(1, [](int, int rank) { return std::vector(1 - rank, through({0, 1})); });
    }
    student.expect_right_weights();
  });
}

TEST(Paths, ThroughTwoModelsOfOneShapeAreNamedAsSuch) {
  for (const int earlier_passes : {0, 2}) {
    run_ranks(2, [&](const Rank& self) {
      std::array walkers{Walker(self, chain({100}), config_for(3)),
                         Walker(self, chain({100}), config_for(3))};
      for (int pass = 0; pass < 2 * earlier_passes; ++pass) {
        walkers.at(pass % 2).run(through({0}, SW_PASS_EVALUATE));
      }
      sw_optimizer* mine = walkers.at(self.rank).get();
      sw_status status = sw_optimizer_begin_pass(mine, SW_PASS_EVALUATE, SW_SYNC_DEFAULT, nullptr);
      if (status == SW_OK) status = sw_optimizer_enter(mine, 0, nullptr);
      EXPECT_FAILS(status, SW_ERROR_MISMATCH, "different models");
    });
  }
}

TEST(Paths, AStepAgainstASaveIsNamedAfterThePassesThatOneRankMade) {
  run_ranks(2, [](const Rank& self) {
    Walker walker(self, chain({100, 200}), config_for(3));
    if (self.rank == 0) walker.run(through({0, 1}));
    const sw_status status = self.rank == 0
                                 ? sw_optimizer_step(walker.get(), nullptr, 0, nullptr)
                                 : sw_checkpoint_save(walker.get(), "unused", 0, nullptr, nullptr);
    EXPECT_FAILS(status, SW_ERROR_MISMATCH, "saving a checkpoint");
  });
}

}  // namespace
}  // namespace sw::test
