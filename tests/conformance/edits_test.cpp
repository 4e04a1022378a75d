// What a caller does to whole weights between steps, and what becomes of it.
#include <array>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

constexpr int64_t kEdited = 9001;  // At W = 2, a shard has two norm blocks and so can be split.
constexpr std::array<int32_t, 2> kUnits{0, 1};

struct Placement {
  sw_dtype dtype;
  int stage;
  double ratio = 0;
  int32_t offload_params = 0;
};

// Master weights beside their weights and apart from them, in each tier, and in their stead.
constexpr std::array kPlacements{Placement{SW_BFLOAT16, 3},       Placement{SW_BFLOAT16, 2},
                                 Placement{SW_FLOAT16, 1, 0.7},   Placement{SW_FLOAT32, 2, 0.7},
                                 Placement{SW_BFLOAT16, 3, 0.7},  Placement{SW_BFLOAT16, 3, 0.7, 1},
                                 Placement{SW_FLOAT32, 3, 0.7, 1}};

class Editor : public Trainer {
 public:
  Editor(const Rank& rank, const Placement& placement)
      : Trainer(rank, chain({kEdited, kEdited}, placement.dtype), config_of(placement)),
        comm_(rank.comm),
        dtype_(placement.dtype) {}

  // Every weight goes down by about the learning rate.
  void descend() {
    give({{0, Floats(kEdited, 1)}, {1, Floats(kEdited, 1)}});
    step();
  }
  void hold() { ok(sw_partition_gather(partition(), kUnits.data(), 2, stream())); }
  void write_back() { ok(sw_partition_write_back(partition(), kUnits.data(), 2, stream())); }
  void release() { ok(sw_partition_release(partition(), kUnits.data(), 2, stream())); }

  // Flips the signs of `count` elements from `first` on, in both tensors' whole copies.
  void negate(int64_t first, int64_t count) {
    const int64_t width = width_of(dtype_);
    for (const int32_t tensor : kUnits) {
      void* whole = nullptr;
      ok(sw_partition_data(partition(), tensor, &whole));
      std::vector<std::uint8_t> bytes(kEdited * width);
      ok(sw_copy(comm_, whole, bytes.data(), kEdited * width, stream()));
      ok(sw_stream_synchronize(stream()));
      for (int64_t i = first; i < first + count; ++i) bytes[(i + 1) * width - 1] ^= 0x80;
      ok(sw_copy(comm_, bytes.data(), whole, kEdited * width, stream()));
      ok(sw_stream_synchronize(stream()));
    }
  }

  // The same edit, as a caller without follow_edits would make it.
  void write_negated(int64_t first, int64_t count) {
    for (const int32_t tensor : kUnits) {
      Floats values = weights(tensor);
      for (float& value : values) value = -value;
      ok(sw_partition_write(partition(), tensor, first, count, &values[first], SW_FLOAT32,
                            stream()));
    }
  }

 private:
  static sw_optimizer_config config_of(const Placement& placement) {
    sw_optimizer_config config = config_for(placement.stage, placement.ratio);
    config.offload_params = placement.offload_params;
    config.loss_scale = 1;
    config.follow_edits = 1;
    return config;
  }

  sw_comm* comm_;
  sw_dtype dtype_;
};

void for_each_placement(int world_size,
                        const std::function<void(const Rank&, const Placement&)>& body) {
  run_ranks(world_size, [&](const Rank& rank) {
    for (const Placement& placement : kPlacements) {
      SCOPED_TRACE(&placement - kPlacements.data());
      body(rank, placement);
    }
  });
}

TEST(Edits, TheNextStepStartsFromThemAndOtherWeightsKeepTheirPrecision) {
  for (const int world_size : {1, 2}) {
    for_each_placement(world_size, [](const Rank& rank, const Placement& placement) {
      Editor edited(rank, placement);
      Editor written(rank, placement);
      for (const bool step_while_held : {false, true}) {
        edited.descend();
        written.descend();
        written.write_negated(3000, 5900);
        edited.hold();
        edited.negate(3000, 5900);
        if (!step_while_held) {
          if (placement.stage == 3) edited.write_back();
          edited.release();
          EXPECT_EQ(edited.bits(), written.bits());
        }
        edited.descend();
        written.descend();
        if (step_while_held) edited.release();
        EXPECT_EQ(edited.bits(), written.bits());
      }
    });
  }
}

TEST(Edits, OneThatIsUndoneBeforeTheStepLeavesNoTrace) {
  for_each_placement(2, [](const Rank& rank, const Placement& placement) {
    Editor edited(rank, placement);
    Editor plain(rank, placement);
    for (int step = 0; step < 2; ++step) {
      plain.descend();
      edited.descend();
      for (int swap = 0; swap < 2; ++swap) {
        edited.hold();
        edited.negate(0, kEdited);
        ok(sw_partition_commit(edited.partition(), kUnits.data(), 2, 0, edited.stream()));
        edited.release();
      }
    }
    EXPECT_EQ(edited.bits(), plain.bits());
  });
}

TEST(Edits, ThoseThatDifferBetweenRanksStopTheStepAndTheSaveUntilOneIsCommitted) {
  for_each_placement(3, [](const Rank& rank, const Placement& placement) {
    Editor editor(rank, placement);
    editor.descend();
    editor.hold();
    if (rank.rank == 2) editor.negate(5, 1);  // In rank 0's shard, so no shard changes.
    const char* named = placement.stage == 3
                            ? "rank 2 edited the weights of unit \"u0\" differently"
                            : "rank 2 edited tensor \"t0\" differently";
    editor.give({{0, Floats(kEdited, 1)}});
    EXPECT_FAILS(sw_optimizer_step(editor.get(), nullptr, 0, editor.stream()), SW_ERROR_MISMATCH,
                 named);
    EXPECT_FAILS(sw_checkpoint_save(editor.get(), "/proc/never", SW_CHECKPOINT_WEIGHTS_ONLY,
                                    nullptr, editor.stream()),
                 SW_ERROR_MISMATCH, named);
    EXPECT_EQ(editor.steps_of(0), 1);
    ok(sw_partition_commit(editor.partition(), kUnits.data(), 2, 2, editor.stream()));
    editor.release();
    editor.step();
    EXPECT_EQ(editor.steps_of(0), 2);
  });
}

TEST(Edits, ShardsThatWereMixedStayRefusedAfterTheRelease) {
  run_ranks(2, [](const Rank& rank) {
    Editor editor(rank, {SW_BFLOAT16, 3});
    editor.hold();
    editor.write_back();
    if (rank.rank == 1) editor.write_back();  // The same copy again is no difference.
    ok(sw_optimizer_compare_weights(editor.get(), editor.stream()));
    if (rank.rank == 1) editor.negate(0, kEdited);
    editor.write_back();
    editor.release();
    editor.give({{0, Floats(kEdited, 1)}});
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_FAILS(sw_optimizer_step(editor.get(), nullptr, 0, editor.stream()), SW_ERROR_MISMATCH,
                   "differently");
      EXPECT_FAILS(sw_optimizer_compare_weights(editor.get(), editor.stream()), SW_ERROR_MISMATCH,
                   "differently");
    }
  });
}

TEST(Edits, ADerivedShardIsStoredOnlyFromAnEditToTheStepOrOnceItsAddressIsKnown) {
  run_ranks(2, [](const Rank& rank) {
    Editor editor(rank, {SW_FLOAT16, 3});
    Editor written(rank, {SW_FLOAT16, 2});
    constexpr int64_t kShard = 4544;
    EXPECT_EQ(editor.counter("state_bytes"), 2 * kShard * 16);
    const auto stored_bytes = [&] {
      editor.hold();
      editor.write_back();
      editor.release();
      return editor.counter("spill_bytes");
    };
    editor.descend();
    written.descend();
    EXPECT_EQ(stored_bytes(), 0);
    editor.hold();
    editor.negate(0, kEdited);
    editor.write_back();
    editor.release();
    written.write_negated(0, kEdited);
    EXPECT_EQ(stored_bytes(), 2 * kShard * 2);
    editor.descend();
    written.descend();
    EXPECT_EQ(stored_bytes(), 0);

    sw_shard shard{};
    ok(sw_partition_shard(editor.partition(), 1, &shard));
    editor.descend();
    written.descend();
    EXPECT_EQ(stored_bytes(), kShard * 2);
    const Floats whole = written.weights(1);
    EXPECT_EQ(read_floats(rank.comm, shard.data, shard.count, SW_FLOAT16),
              Floats(&whole[shard.begin], &whole[shard.begin] + shard.count));
    EXPECT_EQ(editor.bits(), written.bits());
  });
}

TEST(Edits, OnlyWholeUnitsCanBeWrittenBack) {
  run_ranks(1, [](const Rank& rank) {
    const Editor editor(rank, {SW_FLOAT32, 3});
    EXPECT_FAILS(sw_partition_write_back(editor.partition(), kUnits.data(), 1, nullptr),
                 SW_ERROR_STATE, "not gathered");
  });
}

}  // namespace
}  // namespace sw::test
