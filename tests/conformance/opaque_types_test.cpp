// The types that are never trained or converted: int8, bool and the 8-bit floats.
#include "checkpoint/trainee.hpp"
#include "collective_trial.hpp"

namespace sw::test {
namespace {

using checkpoints::Recipe;
using checkpoints::Trainee;
using collectives::Kind;
using collectives::Shape;
using collectives::Trial;

struct Opaque {
  sw_dtype dtype;
  std::string name;
  std::string saved_as;
};

const std::array<Opaque, 4> kTypes{{{SW_INT8, "int8", "I8"},
                                    {SW_BOOL, "bool", "BOOL"},
                                    {SW_FLOAT8_E4M3, "float8_e4m3fn", "F8_E4M3"},
                                    {SW_FLOAT8_E5M2, "float8_e5m2", "F8_E5M2"}}};

// Tensor 0 is trained, and tensor i + 1 is frozen and has kTypes[i].
Recipe with_frozen_tensors(Recipe recipe) {
  recipe.tensors = {{"trained", {5}, SW_BFLOAT16, 0}};
  for (const Opaque& type : kTypes) {
    recipe.tensors.push_back({type.name, {13, 79}, type.dtype, SW_FROZEN});
  }
  return recipe;
}

// What a Trainee with `seed` writes to tensor `id`.
std::string initial_bytes(int id, int seed) {
  const std::vector<float> values = checkpoints::noise(int64_t{13} * 79, seed * 100 + id);
  return {reinterpret_cast<const char*>(values.data()), values.size()};
}

TEST(OpaqueTypes, AreRefusedByNameInTheReductionsThatTheyLack) {
  run_ranks(2, [](const Rank& self) {
    sw_group* group = nullptr;
    ASSERT_OK(sw_group_create(self.comm, &group));
    for (const Opaque& type : kTypes) {
      const bool fp8 = type.name.starts_with("float8");
      const std::string text = fp8 ? "can't reduce " + type.name : type.name;
      for (sw_op op = SW_SUM; op <= SW_PROD; ++op) {
        if (!fp8 && op != SW_AVG) continue;
        for (const Shape& shape :
             {Shape{Kind::all_reduce, 4, type.dtype, op}, Shape{Kind::reduce, 4, type.dtype, op},
              Shape{Kind::reduce_scatter, 4, type.dtype, op},
              Shape{Kind::reduce_scatter, 0, type.dtype, op, 0, false, {1, 2}}}) {
          Trial trial(self, shape);
          EXPECT_FAILS(trial.run(), SW_ERROR_ARGUMENT, text);
          EXPECT_FAILS(trial.add_to(group), SW_ERROR_ARGUMENT, text);
        }
      }
    }
    EXPECT_OK(sw_group_destroy(group));
    EXPECT_OK(sw_barrier(self.comm, nullptr));
  });
}

TEST(OpaqueTypes, AreToldApartWhenRanksDisagree) {
  run_ranks(2, [](const Rank& self) {
    Trial trial(self, {Kind::all_gather, 4, self.rank == 0 ? SW_INT8 : SW_FLOAT8_E5M2});
    EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH,
                 "rank 0 all_gather(4 x int8), rank 1 all_gather(4 x float8_e5m2)");
  });
}

TEST(OpaqueTypes, AreNeitherTrainedNorConvertedByAWrite) {
  run_ranks(1, [](const Rank& self) {
    const Trainee job(self, with_frozen_tensors({}), 1);
    sw_partition* partition = partition_of(job.optimizer());
    sw_model* model = nullptr;
    int32_t id = 0;
    ASSERT_OK(sw_model_create(SW_AUTO, &model));
    ASSERT_OK(sw_model_add_unit(model, "unit", 0, &id));
    const float value = 1;
    int32_t tensor = 0;
    for (const Opaque& type : kTypes) {
      EXPECT_FAILS(sw_model_add_tensor(model, 0, "w", type.dtype, nullptr, 0, 0, &id),
                   SW_ERROR_ARGUMENT, "is " + type.name + ", but only");
      EXPECT_FAILS(sw_partition_write(partition, ++tensor, 0, 1, &value, SW_FLOAT32, nullptr),
                   SW_ERROR_ARGUMENT, "is " + type.name + " and can't be written from float32");
    }
    EXPECT_OK(sw_model_destroy(model));
  });
}

TEST(OpaqueTypes, KeepTheirBitsThroughTrainingACheckpointAndAnExport) {
  const TemporaryFolder folder;
  const std::string path = folder / "checkpoint";
  checkpoints::train_and_save(3, with_frozen_tensors({}), path, 1);
  run_ranks(2, [&](const Rank& self) {
    for (const Recipe& layout : {Recipe{.stage = 1, .units = 1}, Recipe{.offload_params = true}}) {
      Trainee job(self, with_frozen_tensors(layout), 2);
      for (int id = 1; id <= 4; ++id) EXPECT_EQ(job.weights(id), initial_bytes(id, 2));
      ASSERT_OK(job.load(path));
      for (int id = 1; id <= 4; ++id) EXPECT_EQ(job.weights(id), initial_bytes(id, 1));
    }
  });

  const std::string out = folder / "model.safetensors";
  ASSERT_OK(sw_checkpoint_export(path.c_str(), out.c_str(), SW_FLOAT32, nullptr, nullptr));
  const std::string file = read_file(out);
  int id = 0;
  for (const Opaque& type : kTypes) {
    EXPECT_CONTAINS(file.substr(8), type.name + R"(": {"dtype": ")" + type.saved_as + '"');
    EXPECT_NE(file.find(initial_bytes(++id, 1)), std::string::npos) << type.name;
    EXPECT_FAILS(sw_checkpoint_export(path.c_str(), out.c_str(), type.dtype, nullptr, nullptr),
                 SW_ERROR_ARGUMENT, "not " + type.name);
  }
}

TEST(OpaqueTypes, LoadIntoNoOtherType) {
  const TemporaryFolder folder;
  checkpoints::train_and_save(1, with_frozen_tensors({}), folder.path());
  run_ranks(1, [&](const Rank& self) {
    for (size_t i = 0; i < kTypes.size(); ++i) {
      for (const sw_dtype other :
           std::array<sw_dtype, 3>{SW_UINT8, SW_BFLOAT16, kTypes.at(i ^ 1U).dtype}) {
        Recipe recipe = with_frozen_tensors({});
        recipe.tensors[i + 1].dtype = other;
        EXPECT_FAILS(Trainee(self, recipe, 2).load(folder.path()), SW_ERROR_CHECKPOINT,
                     "is " + kTypes.at(i).saved_as + " [13, 79] in the checkpoint but");
      }
    }
  });
}

}  // namespace
}  // namespace sw::test
