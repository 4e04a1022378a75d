#include "api/optimizer_config.hpp"
#include "api/saving.hpp"

using namespace sw;
using namespace sw::api;

namespace {

const char* to_slot_name(sw_state state) {
  require(state >= SW_STATE_MASTER && state <= SW_STATE_MOMENT2, state, " is not an sw_state");
  return state == SW_STATE_MASTER ? kMaster : kMoments.at(static_cast<std::size_t>(state - 1));
}

sw_group_settings to_settings(const GroupSettings& g) {
  return {0,          g.lr,        g.weight_decay,     g.beta1,           g.beta2, g.eps,
          g.momentum, g.dampening, g.nesterov ? 1 : 0, g.maximize ? 1 : 0};
}

}  // namespace

sw_status sw_optimizer_create(sw_comm* comm, const sw_model* model,
                              const sw_optimizer_config* config, sw_optimizer** optimizer) {
  return guard([&] {
    const std::shared_ptr<Communicator>& ranks = checked(comm, "comm").comm;
    std::shared_ptr<const Model> copy;
    OptimizerOptions options;
    auto handle = std::make_unique<sw_optimizer>();
    const Label label{"creating an optimizer"};
    const auto create = [&] {
      ranks->agree(label, [&] {
        output(optimizer, "optimizer") = nullptr;
        copy = copy_model(model);
        options = to_options(config, *copy);
      });
      handle->optimizer = Optimizer::create(ranks, copy, options);
    };
    const SliceChoice slice = to_slice_choice(config);
    slice.all ? slice.all->agree(label, create) : create();
    Optimizer& made = *handle->optimizer;
    if (slice.all)
      made.store().slices().join(slice.all, slice.index, *copy, options.describe(), label);
    handle->saves = std::make_unique<checkpoint::Saves>(made);
    handle->partition.attach(made.pass(), made.partition(), made.prefetcher(), made.driver());
    handle->reducer.attach(made.reducer(), made.driver());
    *optimizer = handle.release();
  });
}

sw_status sw_optimizer_destroy(sw_optimizer* optimizer) {
  return guard([&] {
    if (optimizer == nullptr || optimizer->generation != process_generation()) return;
    const std::unique_ptr<sw_optimizer> owner(optimizer);
    untrack_saves(*optimizer);
    optimizer->saves->wait();
  });
}

sw_status sw_optimizer_partition(sw_optimizer* optimizer, sw_partition** partition) {
  return guard(
      [&] { output(partition, "partition") = &checked(optimizer, "optimizer").partition; });
}

sw_status sw_optimizer_reducer(sw_optimizer* optimizer, sw_reducer** reducer) {
  return guard([&] { output(reducer, "reducer") = &checked(optimizer, "optimizer").reducer; });
}

sw_status sw_optimizer_get_plan(sw_optimizer* optimizer, sw_memory_plan* plan, size_t size) {
  return guard([&] { write_plan(optimizer_of(optimizer).plan(), plan, size); });
}

sw_status sw_group_settings_init(sw_group_settings* settings, size_t size) {
  return guard([&] { write_struct(to_settings({}), settings, size, "settings"); });
}

sw_status sw_optimizer_set_group(sw_optimizer* optimizer, int32_t group,
                                 const sw_group_settings* settings) {
  return guard([&] {
    Optimizer& target = optimizer_of(optimizer);
    require(settings != nullptr, "settings is null");
    const sw_group_settings s = read_struct(settings, to_settings({}), "settings");
    target.set_group(to_id(group, "group"),
                     {s.lr, s.weight_decay, s.beta1, s.beta2, s.eps, s.momentum, s.dampening,
                      s.nesterov != 0, s.maximize != 0});
  });
}

sw_status sw_optimizer_get_group(sw_optimizer* optimizer, int32_t group,
                                 sw_group_settings* settings, size_t size) {
  return guard([&] {
    write_struct(to_settings(optimizer_of(optimizer).group(to_id(group, "group"))), settings, size,
                 "settings");
  });
}

sw_status sw_optimizer_begin_pass(sw_optimizer* optimizer, sw_pass pass, sw_sync sync,
                                  sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    optimizer->optimizer->driver().begin(Tracks::both, to_pass(pass), to_sync(sync), on);
  });
}

sw_status sw_optimizer_enter(sw_optimizer* optimizer, int32_t unit, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    optimizer->optimizer->driver().enter(Tracks::both, to_id(unit, "unit"), on);
  });
}

sw_status sw_optimizer_leave(sw_optimizer* optimizer, int32_t unit, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    optimizer->optimizer->driver().leave(Tracks::both, to_id(unit, "unit"), on);
  });
}

sw_status sw_optimizer_add_gradient(sw_optimizer* optimizer, int32_t tensor, const void* gradient,
                                    sw_dtype dtype, sw_stream* stream) {
  sw_reducer* reducer = nullptr;
  const sw_status status = sw_optimizer_reducer(optimizer, &reducer);
  return status == SW_OK ? sw_reducer_add_gradient(reducer, tensor, gradient, dtype, stream)
                         : status;
}

sw_status sw_optimizer_end_pass(sw_optimizer* optimizer, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream,
                        [&](Stream& on) { optimizer->optimizer->driver().end(Tracks::both, on); });
}

sw_status sw_optimizer_begin_recompute(sw_optimizer* optimizer, int32_t unit, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    optimizer->optimizer->driver().enter(Tracks::weights, to_id(unit, "unit"), on);
  });
}

sw_status sw_optimizer_end_recompute(sw_optimizer* optimizer, int32_t unit, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    optimizer->optimizer->driver().leave(Tracks::weights, to_id(unit, "unit"), on);
  });
}

sw_status sw_optimizer_get_phase(sw_optimizer* optimizer, sw_phase* phase, size_t size) {
  return guard([&] {
    Optimizer& source = optimizer_of(optimizer);
    write_struct(sw_phase{0, static_cast<sw_pass>(source.pass().current(Track::gradients)),
                          static_cast<sw_gradient_state>(source.reducer().state()),
                          static_cast<int64_t>(source.reducer().passes())},
                 phase, size, "phase");
  });
}

sw_status sw_optimizer_compare_weights(sw_optimizer* optimizer, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::numbered, stream, [&](Stream& on) {
    optimizer->optimizer->pass().require_no_update("comparing the weights");
    optimizer->optimizer->comm().join({"comparing the weights"}, on);
    optimizer->optimizer->require_same_weights("they no longer have one model", on);
  });
}

sw_status sw_optimizer_loss_scale(sw_optimizer* optimizer, double* scale) {
  return guard([&] { output(scale, "scale") = optimizer_of(optimizer).loss_scale().scale; });
}

sw_status sw_optimizer_set_loss_scale(sw_optimizer* optimizer, double scale) {
  return guard([&] { optimizer_of(optimizer).set_loss_scale(to_loss_scale(scale, "scale")); });
}

sw_status sw_optimizer_step(sw_optimizer* optimizer, sw_step_result* result, size_t size,
                            sw_stream* stream) {
  return take_step(optimizer, result, size, stream,
                   [&](Stream& on) { return optimizer->optimizer->step(on); });
}

sw_status sw_optimizer_local_norm(sw_optimizer* optimizer, double* sum_of_squares,
                                  sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    double& sum = output(sum_of_squares, "sum_of_squares");
    sum = optimizer->optimizer->local_norm(on);
  });
}

sw_status sw_optimizer_apply(sw_optimizer* optimizer, double scale, sw_step_result* result,
                             size_t size, sw_stream* stream) {
  return take_step(optimizer, result, size, stream,
                   [&](Stream& on) { return optimizer->optimizer->apply(scale, on); });
}

sw_status sw_optimizer_read_state(sw_optimizer* optimizer, int32_t tensor, sw_state state,
                                  float* values, int64_t* steps, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    Optimizer& source = *optimizer->optimizer;
    const Id id = to_id(tensor, "tensor");
    const Range owned = source.store().map().owned(id);
    const char* name = to_slot_name(state);
    if (values != nullptr) {
      source.pass().require_no_update("reading a tensor's state");
      source.store().read(source.slot_of(id, name, kBuiltIn), id, owned, values, on);
    }
    if (steps != nullptr) *steps = source.tensor_steps()[id];
  });
}

sw_status sw_optimizer_write_state(sw_optimizer* optimizer, int32_t tensor, sw_state state,
                                   const float* values, const int64_t* steps, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    Optimizer& target = *optimizer->optimizer;
    const Id id = to_id(tensor, "tensor");
    const Slot& slot = target.slot_of(id, to_slot_name(state), kBuiltIn);
    if (values != nullptr) target.pass().require_no_update("setting a tensor's state");
    if (steps != nullptr) to_size(*steps, "steps");
    const Range owned = target.store().map().owned(id);
    if (values != nullptr && slot.kind() == SlotKind::master) {
      target.partition().write(id, owned, values, DType::float32, on);
    } else if (values != nullptr) {
      target.store().write(slot, id, owned, values, DType::float32, on);
    }
    if (steps != nullptr) target.tensor_steps()[id] = *steps;
  });
}

sw_status sw_optimizer_counter(sw_optimizer* optimizer, const char* key, int64_t* value) {
  return guard([&] { read_counter(optimizer_of(optimizer).counters(), key, value); });
}

sw_status sw_optimizer_counter_key(sw_optimizer* optimizer, int32_t index, const char** key) {
  return guard([&] { read_counter_key(optimizer_of(optimizer).counters(), index, key); });
}
