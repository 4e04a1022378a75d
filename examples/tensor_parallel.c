/* ZeRO stage 3 beside tensor parallelism, on 2 x 2 ranks. The model is
 *
 *   y = down . tanh(up x) + bias
 *
 * Each of two slices has half of the hidden units, and both have the bias. Two ranks share each
 * slice, and each of them takes half of the batch.
 *
 * Usage: tensor_parallel [FOLDER]. With a folder, it resumes if that exists, and saves there. */
#include <math.h>
#include <shardwire/shardwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "local_ranks.h"

enum { SLICES = 2, SLICE_RANKS = 2, STEPS = 20 };
enum { INPUTS = 3, HIDDEN = 8 / SLICES, BATCH = 16 / SLICE_RANKS }; /* What one rank has. */
enum { UP, DOWN, BIAS, TENSORS };

static void check(sw_status status) {
  if (status == SW_OK) return;
  fprintf(stderr, "%s\n", sw_last_error());
  exit(1);
}

/* From -1 to 1. */
static float noise(int key) { return (float)(key * key % 101) / 50 - 1; }

static sw_optimizer* make_optimizer(sw_comm* job, sw_comm* same_slice, int slice) {
  sw_model* model;
  int32_t id;
  const int64_t shape[] = {HIDDEN, INPUTS};
  check(sw_model_create(1, &model));
  check(sw_model_add_unit(model, "layers", 0, &id));
  check(sw_model_add_tensor(model, 0, "up", SW_FLOAT32, shape, 2, 0, &id));
  check(sw_model_add_tensor(model, 0, "down", SW_FLOAT32, shape, 1, 0, &id));
  check(sw_model_add_tensor(model, 0, "bias", SW_FLOAT32, NULL, 0, 0, &id));
  check(sw_model_mark_replicated(model, BIAS));

  sw_optimizer_config config;
  check(sw_optimizer_config_init(&config, sizeof config));
  config.algorithm = SW_SGD;
  config.clip_norm = 1;
  config.keep_bytes = 0; /* Otherwise a model this small would stay whole. */
  config.all_slices = job;
  config.slice = slice;
  sw_optimizer* optimizer;
  check(sw_optimizer_create(same_slice, model, &config, &optimizer));
  sw_model_destroy(model);

  sw_group_settings group;
  check(sw_group_settings_init(&group, sizeof group));
  group.lr = 0.2;
  check(sw_optimizer_set_group(optimizer, 0, &group));

  sw_partition* partition;
  float up[HIDDEN * INPUTS], down[HIDDEN];
  for (int i = 0; i < HIDDEN * INPUTS; ++i) up[i] = noise(20 + slice * HIDDEN * INPUTS + i) / 2;
  for (int i = 0; i < HIDDEN; ++i) down[i] = noise(70 + slice * HIDDEN + i) / 2;
  check(sw_optimizer_partition(optimizer, &partition));
  check(sw_partition_write(partition, UP, 0, HIDDEN * INPUTS, up, SW_FLOAT32, NULL));
  check(sw_partition_write(partition, DOWN, 0, HIDDEN, down, SW_FLOAT32, NULL));
  return optimizer;
}

static void begin_pass(sw_optimizer* optimizer, sw_pass pass, const float* weights[TENSORS]) {
  sw_partition* partition;
  check(sw_optimizer_partition(optimizer, &partition));
  check(sw_optimizer_begin_pass(optimizer, pass, SW_SYNC_DEFAULT, NULL));
  check(sw_optimizer_enter(optimizer, 0, NULL));
  for (int tensor = 0; tensor < TENSORS; ++tensor) {
    void* data;
    check(sw_partition_data(partition, tensor, &data));
    weights[tensor] = data;
  }
}

static void end_pass(sw_optimizer* optimizer) {
  check(sw_optimizer_leave(optimizer, 0, NULL));
  check(sw_optimizer_end_pass(optimizer, NULL));
}

/* Forward and backward, from sample number `first` on. Returns the mean squared error. */
static float differentiate(sw_optimizer* optimizer, sw_comm* same_data, int first) {
  const float* w[TENSORS];
  float x[BATCH][INPUTS], hidden[BATCH][HIDDEN], error[BATCH] = {0}, loss = 0;
  begin_pass(optimizer, SW_PASS_FORWARD, w);
  for (int s = 0; s < BATCH; ++s) {
    for (int i = 0; i < INPUTS; ++i) x[s][i] = noise((first + s) * INPUTS + i);
    for (int h = 0; h < HIDDEN; ++h) {
      float sum = 0;
      for (int i = 0; i < INPUTS; ++i) sum += w[UP][h * INPUTS + i] * x[s][i];
      hidden[s][h] = tanhf(sum);
      error[s] += w[DOWN][h] * hidden[s][h];
    }
  }
  /* Tensor parallelism itself is the caller's: here, one sum over the slices. */
  check(sw_all_reduce(error, error, BATCH, SW_FLOAT32, SW_SUM, same_data, NULL));
  for (int s = 0; s < BATCH; ++s) {
    error[s] += w[BIAS][0] - (2 * x[s][0] - x[s][1] + 1);
    loss += error[s] * error[s] / BATCH;
  }
  end_pass(optimizer);

  float gradients[TENSORS][HIDDEN * INPUTS] = {{0}};
  begin_pass(optimizer, SW_PASS_BACKWARD, w);
  for (int s = 0; s < BATCH; ++s) {
    const float slope = 2 * error[s] / BATCH;
    gradients[BIAS][0] += slope;
    for (int h = 0; h < HIDDEN; ++h) {
      const float inner = slope * w[DOWN][h] * (1 - hidden[s][h] * hidden[s][h]);
      gradients[DOWN][h] += slope * hidden[s][h];
      for (int i = 0; i < INPUTS; ++i) gradients[UP][h * INPUTS + i] += inner * x[s][i];
    }
  }
  for (int tensor = 0; tensor < TENSORS; ++tensor) {
    check(sw_optimizer_add_gradient(optimizer, tensor, gradients[tensor], SW_FLOAT32, NULL));
  }
  end_pass(optimizer);
  return loss;
}

static int train(sw_comm_config* config, void* user) {
  const char* folder = user;
  sw_comm *job, *same_slice, *same_data;
  sw_comm_info info;
  check(sw_comm_create(config, &job));
  check(sw_comm_get_info(job, &info, sizeof info));
  if (info.world_size != SLICES * SLICE_RANKS) {
    fprintf(stderr, "this example needs %d ranks\n", SLICES * SLICE_RANKS);
    exit(2);
  }
  const int slice = info.rank % SLICES, place = info.rank / SLICES;
  check(sw_comm_split(job, slice, place, &same_slice));
  check(sw_comm_split(job, place, slice, &same_data));
  sw_optimizer* optimizer = make_optimizer(job, same_slice, slice);

  int64_t done = 0;
  if (folder != NULL && access(folder, F_OK) == 0) {
    check(sw_checkpoint_load(optimizer, folder, 0, NULL, NULL));
    check(sw_optimizer_read_state(optimizer, UP, SW_STATE_MASTER, NULL, &done, NULL));
  }
  for (int step = (int)done; step < done + STEPS; ++step) {
    float loss = differentiate(optimizer, same_data, (step % 100 * SLICE_RANKS + place) * BATCH);
    sw_step_result result;
    check(sw_optimizer_step(optimizer, &result, sizeof result, NULL));
    check(sw_all_reduce(&loss, &loss, 1, SW_FLOAT32, SW_AVG, same_slice, NULL));
    if (info.rank == 0) printf("step %d loss %.6f norm %.6f\n", step, loss, result.grad_norm);
  }
  if (folder != NULL) check(sw_checkpoint_save(optimizer, folder, 0, NULL, NULL));

  sw_optimizer_destroy(optimizer);
  sw_comm_destroy(same_data);
  sw_comm_destroy(same_slice);
  sw_comm_destroy(job);
  return 0;
}

int main(int count, char** words) {
  return run_ranks(SLICES * SLICE_RANKS, train, count > 1 ? words[1] : NULL);
}
