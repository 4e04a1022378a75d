#include "api/optimizer_config.hpp"

using namespace sw;
using namespace sw::api;

namespace {

const Slot& array_of(Optimizer& optimizer, Id tensor, const char* name, const void* values,
                     int64_t bytes) {
  require(name != nullptr && (values != nullptr || bytes == 0), "name or values is null");
  optimizer.pass().require_no_update("copying a tensor's state");
  const TensorSpec& spec = optimizer.model().tensor(tensor);
  const Slot& slot = optimizer.slot_of(tensor, name, spec.rule);
  const std::size_t held = slot.held(tensor).size() * size_of(slot.plan().type);
  require(to_size(bytes, "bytes") == held, "bytes is ", bytes, ", but this rank has ", held,
          " of \"", name, "\" for tensor \"", spec.name, "\"");
  return slot;
}

}  // namespace

sw_status sw_update_config_init(sw_update_config* config, size_t size) {
  return guard([&] { write_struct(sw_update_config{}, config, size, "config"); });
}

sw_status sw_optimizer_begin_update(sw_optimizer* optimizer, int32_t rule,
                                    const sw_update_config* config, sw_step_result* result,
                                    size_t size, sw_stream* stream) {
  return take_step(optimizer, result, size, stream, [&](Stream& on) {
    const sw_update_config given = read_struct(config, sw_update_config{}, "config");
    require(given.scope >= SW_UPDATE_USED && given.scope <= SW_UPDATE_EDIT, given.scope,
            " is not an sw_update_scope");
    UpdateRequest request{to_id(rule, "rule"), static_cast<UpdateScope>(given.scope), std::nullopt,
                          static_cast<std::uint64_t>(given.settings_hash)};
    if (given.scale != nullptr) request.scale = *given.scale;
    return optimizer->optimizer->begin_update(request, on);
  });
}

sw_status sw_optimizer_next_batch(sw_optimizer* optimizer, int32_t* pieces, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    int32_t& count = output(pieces, "pieces");
    Batches& batches = optimizer->optimizer->batches();
    batches.next(on);
    count = static_cast<int32_t>(batches.pieces().size());
  });
}

sw_status sw_optimizer_get_piece(sw_optimizer* optimizer, int32_t index, sw_piece* piece,
                                 size_t size) {
  return guard([&] {
    Optimizer& source = optimizer_of(optimizer);
    const std::vector<RulePiece>& pieces = source.batches().pieces();
    require(to_id(index, "index") < pieces.size(), "there is no piece ", index, ": the batch has ",
            pieces.size());
    const RulePiece& own = pieces[static_cast<std::size_t>(index)];
    const sw_shard weights = to_shard(own.weights);
    write_struct(
        sw_piece{0, static_cast<int32_t>(own.tensor), source.model().tensors()[own.tensor].group,
                 weights.begin, weights.count, source.tensor_steps()[own.tensor],
                 static_cast<float*>(weights.data), own.gradient, own.state.data(), weights.tier,
                 static_cast<sw_tier>(own.state_tier)},
        piece, size, "piece");
  });
}

sw_status sw_optimizer_end_update(sw_optimizer* optimizer, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream,
                        [&](Stream& on) { optimizer->optimizer->end_update(on); });
}

sw_status sw_optimizer_state_shard(sw_optimizer* optimizer, int32_t tensor, const char* name,
                                   sw_tier tier, sw_shard* shard, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    sw_shard& found = output(shard, "shard");
    require(name != nullptr, "name is null");
    found = to_shard(
        optimizer->optimizer->state_shard(to_id(tensor, "tensor"), name, to_tier(tier), on));
  });
}

sw_status sw_optimizer_read_array(sw_optimizer* optimizer, int32_t tensor, const char* name,
                                  void* values, int64_t bytes, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    const Id id = to_id(tensor, "tensor");
    const Slot& slot = array_of(*optimizer->optimizer, id, name, values, bytes);
    optimizer->optimizer->store().read(slot, id, slot.held(id), values, on);
  });
}

sw_status sw_optimizer_write_array(sw_optimizer* optimizer, int32_t tensor, const char* name,
                                   const void* values, int64_t bytes, sw_stream* stream) {
  return call_optimizer(optimizer, Refusal::local, stream, [&](Stream& on) {
    const Id id = to_id(tensor, "tensor");
    const Slot& slot = array_of(*optimizer->optimizer, id, name, values, bytes);
    require(slot.kind() == SlotKind::state, "sw_optimizer_write_state sets master weights");
    optimizer->optimizer->store().write(slot, id, slot.held(id), values, slot.plan().type, on);
  });
}
