#include "conformance/models.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sw::test {

int Net::units() const {
  int count = 0;
  for (const TensorDef& tensor : tensors) count = std::max(count, tensor.unit + 1);
  return count;
}

std::vector<int64_t> Net::offsets() const {
  std::vector<int64_t> starts{0};
  for (const TensorDef& tensor : tensors) starts.push_back(starts.back() + tensor.count);
  return starts;
}

Net chain(const std::vector<int64_t>& counts, sw_dtype dtype) {
  Net net;
  for (const int64_t count : counts) net.tensors.push_back({net.size(), count, dtype});
  return net;
}

Net transformer(int blocks, int64_t count, sw_dtype dtype) {
  Net net{{{0, count / 2, dtype}}, true};
  for (int block = 1; block <= blocks; ++block) {
    net.tensors.push_back({block, count, dtype});
    net.tensors.push_back({block, 13, dtype});
  }
  return net;
}

Owned<sw_model> describe(const Net& net) {
  sw_model* model = nullptr;
  ok(sw_model_create(net.alignment, &model));
  Owned<sw_model> owned(model, sw_model_destroy);
  int32_t id = 0;
  for (int unit = 0; unit < net.units(); ++unit) {
    const std::string name = std::string("u").append(std::to_string(unit));
    ok(sw_model_add_unit(model, name.c_str(), net.outer && unit == 0 ? SW_UNIT_OUTER : 0, &id));
  }
  for (int tensor = 0; tensor < net.size(); ++tensor) {
    const TensorDef& def = net.at(tensor);
    const std::string name = std::string("t").append(std::to_string(tensor));
    ok(sw_model_add_tensor(model, def.unit, name.c_str(), def.dtype, &def.count, 1, def.group,
                           &id));
  }
  return owned;
}

Owned<sw_stream> make_stream(sw_comm* comm) {
  sw_stream* stream = nullptr;
  ok(sw_stream_create(comm, &stream));
  return {stream, sw_stream_destroy};
}

sw_optimizer_config config_for(int stage, double offload_ratio) {
  sw_optimizer_config config;
  ok(sw_optimizer_config_init(&config, sizeof config));
  config.stage = stage;
  config.keep_bytes = 0;
  config.offload_ratio = offload_ratio;
  return config;
}

sw_group_settings settings_for(double lr, double weight_decay) {
  sw_group_settings settings;
  ok(sw_group_settings_init(&settings, sizeof settings));
  settings.lr = lr;
  settings.weight_decay = weight_decay;
  return settings;
}

float round_to(sw_dtype dtype, float value) {
  if (dtype == SW_FLOAT32 || value == 0) return value;
  const int spacing =
      dtype == SW_BFLOAT16 ? std::ilogb(value) - 7 : std::max(std::ilogb(value), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(value, -spacing)), spacing);
}

Floats to_floats(const std::vector<std::uint16_t>& bits, sw_dtype dtype) {
  Floats values;
  for (const std::uint32_t word : bits) {
    const auto exponent = static_cast<int>(word >> 10U & 31U);
    const auto digits = static_cast<float>((word & 1023U) + (exponent == 0 ? 0 : 1024));
    const float half = std::ldexp(word >> 15U == 0 ? digits : -digits, std::max(exponent, 1) - 25);
    values.push_back(dtype == SW_BFLOAT16 ? std::bit_cast<float>(word << 16U) : half);
  }
  return values;
}

float unit_noise(std::uint64_t key) {
  key = (key ^ (key >> 30U)) * 0xBF58476D1CE4E5B9U;
  key = (key ^ (key >> 27U)) * 0x94D049BB133111EBU;
  return static_cast<float>(key >> 48U) / 65536;
}

Floats initial_weights(int tensor, int64_t count) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = (unit_noise(i * 4099 + tensor + 7) - 0.5F) / 3;
  return values;
}

Floats read_floats(sw_comm* comm, const void* data, int64_t count, sw_dtype dtype) {
  Floats values(count);
  std::vector<std::uint16_t> bits(count);
  void* target = dtype == SW_FLOAT32 ? static_cast<void*>(values.data()) : bits.data();
  ok(sw_copy(comm, data, target, count * width_of(dtype), nullptr));
  return dtype == SW_FLOAT32 ? values : to_floats(bits, dtype);
}

Floats read_tensor(sw_partition* partition, const Net& net, int tensor) {
  const TensorDef& def = net.at(tensor);
  Floats values(def.count);
  std::vector<std::uint16_t> bits(def.count);
  void* target = def.dtype == SW_FLOAT32 ? static_cast<void*>(values.data()) : bits.data();
  ok(sw_partition_read(partition, tensor, target, nullptr));
  return def.dtype == SW_FLOAT32 ? values : to_floats(bits, def.dtype);
}

void write_initial_weights(sw_partition* partition, const Net& net) {
  for (int tensor = 0; tensor < net.size(); ++tensor) {
    const int64_t count = net.at(tensor).count;
    const Floats values = initial_weights(tensor, count);
    ok(sw_partition_write(partition, tensor, 0, count, values.data(), SW_FLOAT32, nullptr));
  }
}

}  // namespace sw::test
