/* The model's math, which knows nothing of Shardwire: it predicts a byte from the eight before it,
 * with an embedding, residual MLP blocks and a linear head. */
#ifndef BYTE_LM_NETWORK_H
#define BYTE_LM_NETWORK_H

#include <stdint.h>

enum {
  SYMBOLS = 256,
  CONTEXT = 8,
  EMBEDDING = 32,
  WIDTH = 320,
  HIDDEN = 960,
  BLOCKS = 5,
  LAYERS = BLOCKS + 2, /* The input, the blocks and the head. */
  LAYER_TENSORS = 2,
  MAX_TENSOR_ELEMENTS = WIDTH * HIDDEN,
  BATCH = 32 /* Samples in one pass of one rank. */
};

typedef struct tensor_spec {
  const char* name;
  int64_t shape[2];
  float initial_deviation;
} tensor_spec;

/* Each sample is a context followed by the byte to predict. */
typedef struct batch {
  uint8_t samples[BATCH][CONTEXT + 1];
} batch;

/* One feature of every sample. Arrays of these let the compiler vectorize over the batch. */
typedef float feature[BATCH];

/* What a forward pass leaves for the backward pass. */
typedef struct activations {
  batch input;
  feature embedded[CONTEXT * EMBEDDING];
  feature stream[WIDTH]; /* The residual stream; during backward, its gradient. */
  feature normed[LAYERS][WIDTH];
  feature norm_scale[LAYERS];
  feature hidden[LAYERS][HIDDEN];
  feature logits[SYMBOLS]; /* After the loss, their gradient. */
} activations;

const tensor_spec* layer_tensor(int layer, int index);

/* The same values on every rank. */
void initial_values(int layer, int index, float* values);

void layer_forward(int layer, float* const weights[LAYER_TENSORS], activations* a);

/* The mean cross-entropy in nats. Backward will compute the gradients of `scale` times it. */
double loss_forward(activations* a, float scale);

/* Overwrites `gradients`, which have the weights' shapes. */
void layer_backward(int layer, float* const weights[LAYER_TENSORS], activations* a,
                    float* const gradients[LAYER_TENSORS]);

#endif
