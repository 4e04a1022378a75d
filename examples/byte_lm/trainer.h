/* All that a framework does to train with Shardwire. Every function here is collective. */
#ifndef BYTE_LM_TRAINER_H
#define BYTE_LM_TRAINER_H

#include <shardwire/shardwire.h>

#include "network.h"
#include "options.h"
#include "text.h"

/* Returns from the calling function if a call fails; sw_last_error() then says why. */
#define TRY(call)                               \
  do {                                          \
    const sw_status try_status = (call);        \
    if (try_status != SW_OK) return try_status; \
  } while (0)

/* Starts as all zeros. Units are numbered as the layers are. */
typedef struct trainer {
  sw_comm* comm;
  sw_comm_info job;
  sw_model* model;
  sw_optimizer* optimizer;
  sw_partition* partition;
  sw_reducer* reducer;
  sw_extras* extras;
  int32_t lion; /* The rule's number, or 0 for AdamW. */
  int32_t tensors[LAYERS][LAYER_TENSORS];
  int64_t parameters;
  int64_t steps_done;
  activations activations;
  /* One layer's gradients, or a tensor on its way in or out. No rank holds the whole model. */
  float scratch[MAX_TENSOR_ELEMENTS];
} trainer;

/* Joins the job, and starts from fresh weights or from a checkpoint. */
sw_status trainer_start(trainer* t, const sw_comm_config* config, const options* settings);

/* One optimizer step over `passes` batches. `loss` is their mean over all ranks. */
sw_status trainer_step(trainer* t, const text* source, int passes, double* loss);

sw_status trainer_save(trainer* t, const char* folder);

/* A hash of every weight's bits. */
sw_status trainer_checksum(trainer* t, uint64_t* checksum);

/* Safe after any failure. */
void trainer_stop(trainer* t);

#endif
