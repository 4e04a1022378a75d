/* Fits y = 3x + 1 at ZeRO stage 3. Run it alone, or under mpirun, torchrun or srun. */
#include <shardwire/shardwire.h>
#include <stdio.h>
#include <stdlib.h>

static void check(sw_status status) {
  if (status == SW_OK) return;
  fprintf(stderr, "%s\n", sw_last_error());
  exit(1);
}

int main(void) {
  sw_comm* comm;
  sw_comm_info job;
  check(sw_comm_create(NULL, &comm));
  check(sw_comm_get_info(comm, &job, sizeof job));

  sw_model* model;
  int32_t unit, tensor;
  const int64_t shape[] = {2};
  check(sw_model_create(SW_AUTO, &model));
  check(sw_model_add_unit(model, "line", 0, &unit));
  check(sw_model_add_tensor(model, unit, "w", SW_FLOAT32, shape, 1, 0, &tensor));

  sw_optimizer* optimizer;
  sw_partition* partition;
  check(sw_optimizer_create(comm, model, NULL, &optimizer)); /* Stage 3, AdamW. */
  check(sw_optimizer_partition(optimizer, &partition));
  sw_group_settings group;
  check(sw_group_settings_init(&group, sizeof group));
  group.lr = 0.05;
  check(sw_optimizer_set_group(optimizer, 0, &group));

  for (int step = 0; step < 500; ++step) {
    const float x = (float)((step + job.rank) % 5 - 2);
    void* data;
    check(sw_optimizer_begin_pass(optimizer, SW_PASS_FORWARD, SW_SYNC_DEFAULT, NULL));
    check(sw_optimizer_enter(optimizer, unit, NULL)); /* Gathers the unit's weights. */
    check(sw_partition_data(partition, tensor, &data));
    const float* w = data;
    const float error = w[0] * x + w[1] - (3 * x + 1);
    check(sw_optimizer_leave(optimizer, unit, NULL));
    check(sw_optimizer_end_pass(optimizer, NULL));

    const float gradient[] = {error * x, error};
    check(sw_optimizer_begin_pass(optimizer, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, NULL));
    check(sw_optimizer_enter(optimizer, unit, NULL));
    check(sw_optimizer_add_gradient(optimizer, tensor, gradient, SW_FLOAT32, NULL));
    check(sw_optimizer_leave(optimizer, unit, NULL)); /* Starts its reduce-scatter. */
    check(sw_optimizer_end_pass(optimizer, NULL));
    check(sw_optimizer_step(optimizer, NULL, 0, NULL));
  }

  float w[2];
  check(sw_partition_read(partition, tensor, w, NULL));
  if (job.rank == 0) printf("y = %.2fx + %.2f\n", w[0], w[1]);
  sw_optimizer_destroy(optimizer);
  sw_model_destroy(model);
  sw_comm_destroy(comm);
  return 0;
}
