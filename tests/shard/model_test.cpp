#include <shardwire/model.h>

#include "support/status.hpp"

namespace sw::test {
namespace {

TEST(Model, RefusesWhatPassesALimitAndStaysAsItWas) {
  sw_model* model = nullptr;
  EXPECT_FAILS(sw_model_create(48, &model), SW_ERROR_ARGUMENT, "power of two");
  ASSERT_OK(sw_model_create(SW_AUTO, &model));
  int32_t id = -1;
  EXPECT_FAILS(sw_model_add_unit(model, "u", 2, &id), SW_ERROR_ARGUMENT, "flag");
  ASSERT_OK(sw_model_add_unit(model, "", 0, &id));
  const auto add = [&](const std::string& name, std::vector<int64_t> shape,
                       sw_dtype dtype = SW_FLOAT32) {
    return sw_model_add_tensor(model, 0, name.c_str(), dtype, shape.data(),
                               static_cast<int32_t>(shape.size()), 0, &id);
  };
  EXPECT_FAILS(add("w", {1LL << 40, 1LL << 40}), SW_ERROR_ARGUMENT, "2^48");
  EXPECT_FAILS(add("w", {3, -1}), SW_ERROR_ARGUMENT, "negative");
  EXPECT_FAILS(add("w", std::vector<int64_t>(17, 1)), SW_ERROR_ARGUMENT, "17 dimensions");
  EXPECT_FAILS(add("w", {3}, SW_INT64), SW_ERROR_ARGUMENT, "can be trained");
  EXPECT_FAILS(add("w", {3}, 99), SW_ERROR_ARGUMENT, "sw_dtype");
  EXPECT_FAILS(add(std::string(4097, 'w'), {3}), SW_ERROR_ARGUMENT, "4096");
  for (const char* broken : {"\xC3", "\x80", "\xC0\xAF", "\xED\xA0\x80", "\xF5\x80\x80\x80"}) {
    EXPECT_FAILS(add(broken, {3}), SW_ERROR_ARGUMENT, "UTF-8");
  }
  EXPECT_OK(add("вес/\"重み\"🙂", {}));
  EXPECT_EQ(id, 0);
  EXPECT_OK(sw_model_add_alias(model, 0, "w"));
  EXPECT_FAILS(add("w", {3}), SW_ERROR_ARGUMENT, "already has");
  EXPECT_OK(sw_model_destroy(model));
}

}  // namespace
}  // namespace sw::test
