/* The program of docs/tutorials/c.md. */
#include <shardwire/shardwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LAYERS = 8, WIDTH = 250000, SAMPLES = 4 };

static sw_comm* comm;
static sw_comm_info job;
static sw_optimizer* optimizer;
static sw_partition* partition;

static void check(sw_status status) {
  if (status == SW_OK) return;
  fprintf(stderr, "%s\n", sw_last_error());
  exit(1);
}

static void create_optimizer(int stage) {
  sw_model* model;
  check(sw_model_create(SW_AUTO, &model));
  for (int layer = 0; layer < LAYERS; ++layer) {
    char name[32];
    const int64_t shape[] = {WIDTH};
    int32_t unit, tensor; /* Both count from 0, so both equal `layer`. */
    snprintf(name, sizeof name, "layer%d", layer);
    check(sw_model_add_unit(model, name, 0, &unit));
    check(sw_model_add_tensor(model, unit, name, SW_FLOAT32, shape, 1, /*group=*/0, &tensor));
  }

  sw_optimizer_config config;
  check(sw_optimizer_config_init(&config, sizeof config));
  config.stage = stage;
  check(sw_optimizer_create(comm, model, &config, &optimizer));
  check(sw_optimizer_partition(optimizer, &partition));
  check(sw_model_destroy(model));

  static float ones[WIDTH];
  for (int i = 0; i < WIDTH; ++i) ones[i] = 1;
  for (int layer = 0; layer < LAYERS; ++layer) {
    check(sw_partition_write(partition, layer, 0, WIDTH, ones, SW_FLOAT32, NULL));
  }
}

static float x[LAYERS + 1][WIDTH]; /* Each layer's input, and the model's output. */

static const float* enter(int layer) {
  void* weights;
  check(sw_optimizer_enter(optimizer, layer, NULL));
  check(sw_partition_data(partition, layer, &weights));
  return weights;
}

static void forward(int sample) {
  for (int i = 0; i < WIDTH; ++i) x[0][i] = (float)(sample + i % 3);
  check(sw_optimizer_begin_pass(optimizer, SW_PASS_FORWARD, SW_SYNC_DEFAULT, NULL));
  for (int layer = 0; layer < LAYERS; ++layer) {
    const float* w = enter(layer);
    for (int i = 0; i < WIDTH; ++i) x[layer + 1][i] = x[layer][i] * w[i];
    check(sw_optimizer_leave(optimizer, layer, NULL));
  }
  check(sw_optimizer_end_pass(optimizer, NULL));
}

/* Returns the sample's share of the loss. */
static double backward(void) {
  static float dx[WIDTH], dw[WIDTH];
  double loss = 0;
  for (int i = 0; i < WIDTH; ++i) {
    const float error = x[LAYERS][i] - 1.25f * x[0][i];
    loss += error * error;
    dx[i] = 2 * error / WIDTH / SAMPLES * (float)job.world_size;
  }
  check(sw_optimizer_begin_pass(optimizer, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, NULL));
  for (int layer = LAYERS - 1; layer >= 0; --layer) {
    const float* w = enter(layer);
    for (int i = 0; i < WIDTH; ++i) {
      dw[i] = dx[i] * x[layer][i];
      dx[i] *= w[i];
    }
    check(sw_optimizer_add_gradient(optimizer, layer, dw, SW_FLOAT32, NULL));
    check(sw_optimizer_leave(optimizer, layer, NULL));
  }
  check(sw_optimizer_end_pass(optimizer, NULL));
  return loss / WIDTH / SAMPLES;
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: train STAGE STEPS [CHECKPOINT]\n");
    return 2;
  }
  const char* folder = argv[3];
  check(sw_comm_create(NULL, &comm));
  check(sw_comm_get_info(comm, &job, sizeof job));
  create_optimizer(atoi(argv[1]));
  char manifest[4096]; /* A save writes it last, so it marks a whole checkpoint. */
  snprintf(manifest, sizeof manifest, "%s/manifest.json", folder ? folder : "");
  if (folder && access(manifest, F_OK) == 0) {
    check(sw_checkpoint_load(optimizer, folder, 0, NULL, NULL));
  }

  double loss = 0;
  for (int step = 0; step < atoi(argv[2]); ++step) {
    loss = 0;
    for (int sample = job.rank; sample < SAMPLES; sample += job.world_size) {
      forward(sample);
      loss += backward();
    }
    check(sw_optimizer_step(optimizer, NULL, 0, NULL));
  }
  if (folder) check(sw_checkpoint_save(optimizer, folder, 0, NULL, NULL));

  int64_t state, all;
  check(sw_optimizer_counter(optimizer, "state_bytes", &state));
  check(sw_optimizer_counter(optimizer, "device_bytes", &all));
  check(sw_all_reduce(&loss, &loss, 1, SW_FLOAT64, SW_SUM, comm, NULL));
  if (job.rank == 0) {
    printf("loss %.4f, state %.0f MB, with buffers %.0f MB\n", loss, state / 1e6, all / 1e6);
  }
  check(sw_optimizer_destroy(optimizer));
  check(sw_comm_destroy(comm));
}
