#include "api/training.hpp"

using namespace sw;
using namespace sw::api;

namespace {

std::string to_name(const char* name) {
  require(name != nullptr, "name is null");
  return name;
}

}  // namespace

sw_status sw_model_create(int64_t alignment, sw_model** model) {
  return guard([&] {
    sw_model*& created = output(model, "model");
    to_setting(alignment, "alignment");
    created = new sw_model(alignment);
  });
}

sw_status sw_model_add_unit(sw_model* model, const char* name, int32_t flags, int32_t* unit) {
  return guard([&] {
    Model& target = checked(model, "model").model;
    int32_t& id = output(unit, "unit");
    require(flags == 0 || flags == SW_UNIT_OUTER, flags, " is not a unit's flag");
    id = static_cast<int32_t>(target.add_unit(to_name(name), flags == SW_UNIT_OUTER));
  });
}

sw_status sw_model_add_tensor(sw_model* model, int32_t unit, const char* name, sw_dtype dtype,
                              const int64_t* shape, int32_t dimensions, int32_t group,
                              int32_t* tensor) {
  return guard([&] {
    Model& target = checked(model, "model").model;
    int32_t& id = output(tensor, "tensor");
    require(shape != nullptr || dimensions == 0, "shape is null");
    id = static_cast<int32_t>(target.add_tensor(to_id(unit, "unit"), to_name(name), to_dtype(dtype),
                                                {shape, to_size(dimensions, "dimensions")}, group));
  });
}

sw_status sw_model_add_alias(sw_model* model, int32_t tensor, const char* name) {
  return guard(
      [&] { checked(model, "model").model.add_alias(to_id(tensor, "tensor"), to_name(name)); });
}

sw_status sw_model_mark_replicated(sw_model* model, int32_t tensor) {
  return guard([&] { checked(model, "model").model.mark_replicated(to_id(tensor, "tensor")); });
}

sw_status sw_model_add_rule(sw_model* model, const char* name, int32_t flags, const int32_t* groups,
                            int32_t count, int32_t* rule) {
  return guard([&] {
    Model& target = checked(model, "model").model;
    int32_t& id = output(rule, "rule");
    require(flags == 0 || flags == SW_RULE_WHOLE, flags, " is not a rule's flag");
    require(groups != nullptr || count == 0, "groups is null");
    id = static_cast<int32_t>(
        target.add_rule(to_name(name), flags == SW_RULE_WHOLE, {groups, to_size(count, "count")}));
  });
}

sw_status sw_model_add_state(sw_model* model, int32_t rule, const char* name, sw_dtype dtype) {
  return guard([&] {
    checked(model, "model").model.add_state(to_id(rule, "rule"), {to_name(name), to_dtype(dtype)});
  });
}

sw_status sw_model_destroy(sw_model* model) { return destroy(model); }
