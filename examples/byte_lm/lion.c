#include "lion.h"

#include "trainer.h"

sw_status lion_add(sw_model* model, int32_t* rule) {
  const int32_t group = 0;
  TRY(sw_model_add_rule(model, "lion", 0, &group, 1, rule));
  return sw_model_add_state(model, *rule, "momentum", SW_FLOAT32);
}

/* This model computes on the CPU, so it needn't ask which tier a piece is in. */
static void update_piece(const sw_piece* piece, const sw_group_settings* group) {
  const float lr = (float)group->lr;
  const float decay = (float)group->weight_decay;
  float* momentum = piece->state[0];
  for (int64_t i = 0; i < piece->count; ++i) {
    const float blend = 0.9F * momentum[i] + 0.1F * piece->gradient[i];
    const float sign = (float)((blend > 0) - (blend < 0));
    piece->weights[i] -= lr * (sign + decay * piece->weights[i]);
    momentum[i] = 0.99F * momentum[i] + 0.01F * piece->gradient[i];
  }
}

/* The gradients come averaged and clipped. A step that is skipped has no pieces. */
sw_status lion_step(sw_optimizer* optimizer, int32_t rule) {
  /* A rule needn't keep its settings with Shardwire, but ranks then check that theirs agree. */
  sw_group_settings group;
  TRY(sw_optimizer_get_group(optimizer, 0, &group, sizeof group));
  TRY(sw_optimizer_begin_update(optimizer, rule, NULL, NULL, 0, NULL));
  int32_t pieces = 0;
  do {
    TRY(sw_optimizer_next_batch(optimizer, &pieces, NULL));
    for (int32_t index = 0; index < pieces; ++index) {
      sw_piece piece;
      TRY(sw_optimizer_get_piece(optimizer, index, &piece, sizeof piece));
      update_piece(&piece, &group);
    }
  } while (pieces > 0);
  return sw_optimizer_end_update(optimizer, NULL);
}
