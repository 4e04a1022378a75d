#include "trainer.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "lion.h"

/* No call here takes a stream: this model computes on the calling thread, so it wants each call's
 * result on return. Shardwire still gathers and reduces on its own threads meanwhile. */
#define NOW NULL

static int64_t elements_of(int layer, int index) {
  const tensor_spec* spec = layer_tensor(layer, index);
  return spec->shape[0] * spec->shape[1];
}

/* A unit is what is gathered together at stage 3. Here each layer is one. */
static sw_status describe_model(trainer* t, const options* settings) {
  TRY(sw_model_create(SW_AUTO, &t->model));
  if (settings->lion) TRY(lion_add(t->model, &t->lion));
  for (int layer = 0; layer < LAYERS; ++layer) {
    char name[64];
    int32_t unit = 0;
    snprintf(name, sizeof name, "layers.%d", layer);
    TRY(sw_model_add_unit(t->model, name, 0, &unit));
    for (int i = 0; i < LAYER_TENSORS; ++i) {
      const tensor_spec* spec = layer_tensor(layer, i);
      snprintf(name, sizeof name, "layers.%d.%s", layer, spec->name);
      TRY(sw_model_add_tensor(t->model, unit, name, SW_FLOAT32, spec->shape, 2, 0,
                              &t->tensors[layer][i]));
      t->parameters += elements_of(layer, i);
    }
  }
  return SW_OK;
}

/* Every rank writes the same values, a tensor at a time, and keeps its own part of them. */
static sw_status initialize_weights(trainer* t) {
  for (int layer = 0; layer < LAYERS; ++layer) {
    for (int i = 0; i < LAYER_TENSORS; ++i) {
      initial_values(layer, i, t->scratch);
      TRY(sw_partition_write(t->partition, t->tensors[layer][i], 0, elements_of(layer, i),
                             t->scratch, SW_FLOAT32, NOW));
    }
  }
  return SW_OK;
}

static sw_status resume(trainer* t, const char* folder) {
  const void* data = NULL;
  int64_t bytes = 0;
  TRY(sw_checkpoint_load(t->optimizer, folder, 0, t->extras, NOW));
  TRY(sw_extras_get_data(t->extras, &data, &bytes));
  if (bytes == sizeof t->steps_done) memcpy(&t->steps_done, data, sizeof t->steps_done);
  return SW_OK;
}

sw_status trainer_save(trainer* t, const char* folder) {
  TRY(sw_extras_set_data(t->extras, &t->steps_done, sizeof t->steps_done));
  return sw_checkpoint_save(t->optimizer, folder, 0, t->extras, NOW);
}

sw_status trainer_start(trainer* t, const sw_comm_config* config, const options* settings) {
  TRY(sw_comm_create(config, &t->comm));
  TRY(sw_comm_get_info(t->comm, &t->job, sizeof t->job));
  TRY(describe_model(t, settings));

  sw_optimizer_config sharding;
  TRY(sw_optimizer_config_init(&sharding, sizeof sharding));
  sharding.algorithm = SW_ADAMW;
  sharding.stage = settings->stage;
  sharding.offload_ratio = settings->offload;
  sharding.clip_norm = 1;
  TRY(sw_optimizer_create(t->comm, t->model, &sharding, &t->optimizer));
  TRY(sw_optimizer_partition(t->optimizer, &t->partition));
  TRY(sw_optimizer_reducer(t->optimizer, &t->reducer));
  TRY(sw_extras_create(&t->extras));
  return settings->resume != NULL ? resume(t, settings->resume) : initialize_weights(t);
}

/* A layer's weights are whole, at these addresses, only until it is left. */
static sw_status enter_layer(trainer* t, int layer, float* weights[LAYER_TENSORS]) {
  TRY(sw_optimizer_enter(t->optimizer, layer, NOW));
  for (int i = 0; i < LAYER_TENSORS; ++i) {
    void* data = NULL;
    TRY(sw_partition_data(t->partition, t->tensors[layer][i], &data));
    weights[i] = data;
  }
  return SW_OK;
}

static sw_status forward(trainer* t) {
  TRY(sw_optimizer_begin_pass(t->optimizer, SW_PASS_FORWARD, SW_SYNC_DEFAULT, NOW));
  for (int layer = 0; layer < LAYERS; ++layer) {
    float* weights[LAYER_TENSORS];
    TRY(enter_layer(t, layer, weights));
    layer_forward(layer, weights, &t->activations);
    TRY(sw_optimizer_leave(t->optimizer, layer, NOW));
  }
  return sw_optimizer_end_pass(t->optimizer, NOW);
}

static sw_status backward(trainer* t, sw_sync sync) {
  TRY(sw_optimizer_begin_pass(t->optimizer, SW_PASS_BACKWARD, sync, NOW));
  for (int layer = LAYERS - 1; layer >= 0; --layer) {
    float* weights[LAYER_TENSORS];
    float* gradients[LAYER_TENSORS];
    TRY(enter_layer(t, layer, weights));
    /* Backward writes straight into the bucket that will be sent, so nothing is copied. */
    for (int i = 0; i < LAYER_TENSORS; ++i) {
      void* data = NULL;
      TRY(sw_reducer_gradient_buffer(t->reducer, t->tensors[layer][i], SW_FLOAT32, &data, NOW));
      gradients[i] = data;
    }
    layer_backward(layer, weights, &t->activations, gradients);
    for (int i = 0; i < LAYER_TENSORS; ++i) {
      TRY(sw_optimizer_add_gradient(t->optimizer, t->tensors[layer][i], gradients[i], SW_FLOAT32,
                                    NOW));
    }
    TRY(sw_optimizer_leave(t->optimizer, layer, NOW));
  }
  return sw_optimizer_end_pass(t->optimizer, NOW);
}

/* Warms up over ten steps, and decays after a hundred. Lion moves every weight by the full rate, so
 * it gets a lower one. */
static sw_status set_learning_rate(trainer* t) {
  const double step = (double)t->steps_done + 1;
  sw_group_settings group;
  TRY(sw_group_settings_init(&group, sizeof group));
  group.lr = (t->lion ? 2e-4 : 1e-3) * fmin(fmin(step / 10, 1), sqrt(100 / step));
  group.weight_decay = 0.01;
  return sw_optimizer_set_group(t->optimizer, 0, &group);
}

sw_status trainer_step(trainer* t, const text* source, int passes, double* loss) {
  *loss = 0;
  for (int pass = 0; pass < passes; ++pass) {
    sample_batch(source, t->steps_done, pass, t->job.rank, &t->activations.input);
    TRY(forward(t));
    /* Shardwire sums gradients over passes, and averages them over ranks. */
    *loss += loss_forward(&t->activations, 1.0F / (float)passes) / passes;
    /* Stage 1 defers by default. Naming the last pass lets its reduction overlap with backward. */
    TRY(backward(t, pass == passes - 1 ? SW_SYNC_NOW : SW_SYNC_DEFAULT));
  }
  TRY(set_learning_rate(t));
  TRY(t->lion ? lion_step(t->optimizer, t->lion) : sw_optimizer_step(t->optimizer, NULL, 0, NOW));
  ++t->steps_done;
  return sw_all_reduce(loss, loss, 1, SW_FLOAT64, SW_AVG, t->comm, NOW);
}

sw_status trainer_checksum(trainer* t, uint64_t* checksum) {
  const uint8_t* bytes = (const uint8_t*)t->scratch;
  uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
  for (int layer = 0; layer < LAYERS; ++layer) {
    for (int i = 0; i < LAYER_TENSORS; ++i) {
      TRY(sw_partition_read(t->partition, t->tensors[layer][i], t->scratch, NOW));
      const size_t size = elements_of(layer, i) * sizeof(float);
      for (size_t at = 0; at < size; ++at) hash = (hash ^ bytes[at]) * 0x100000001B3;
    }
  }
  *checksum = hash;
  return SW_OK;
}

void trainer_stop(trainer* t) {
  sw_extras_destroy(t->extras);
  sw_optimizer_destroy(t->optimizer);
  sw_model_destroy(t->model);
  sw_comm_destroy(t->comm);
}
