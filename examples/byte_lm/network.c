#include "network.h"

#include <math.h>
#include <string.h>

#include "random.h"

enum { INPUTS = CONTEXT * EMBEDDING, HEAD = LAYERS - 1 };

const tensor_spec* layer_tensor(int layer, int index) {
  static const tensor_spec input[] = {{"embedding", {SYMBOLS, EMBEDDING}, 1.0F},
                                      {"projection", {WIDTH, INPUTS}, 0.06F}};
  static const tensor_spec block[] = {{"up", {HIDDEN, WIDTH}, 0.05F},
                                      {"down", {WIDTH, HIDDEN}, 0.01F}};
  static const tensor_spec head[] = {{"weight", {SYMBOLS, WIDTH}, 0.005F},
                                     {"bias", {SYMBOLS, 1}, 0.0F}};
  return (layer == 0 ? input : layer == HEAD ? head : block) + index;
}

void initial_values(int layer, int index, float* values) {
  const tensor_spec* spec = layer_tensor(layer, index);
  const float bound = spec->initial_deviation * sqrtf(3);
  for (int64_t i = 0; i < spec->shape[0] * spec->shape[1]; ++i) {
    const float uniform = (float)(random_bits(layer * LAYER_TENSORS + index, i) >> 40) * 0x1p-24F;
    values[i] = (2 * uniform - 1) * bound;
  }
}

/* out = the sum over k of factors[k * stride] * rows[k]. Every matrix product is made of these. */
static void weighted_sum(const float* factors, int stride, feature* rows, int count, float* out) {
  feature sum = {0};
  for (int k = 0; k < count; ++k) {
    const float factor = factors[k * stride];
#pragma GCC unroll 8 /* The vectorized loop, so that the sum stays in registers. */
    for (int b = 0; b < BATCH; ++b) sum[b] += factor * rows[k][b];
  }
  memcpy(out, sum, sizeof sum);
}

static void linear(const float* weight, feature* x, int inputs, feature* y, int outputs) {
  for (int o = 0; o < outputs; ++o) weighted_sum(weight + o * inputs, 1, x, inputs, y[o]);
}

/* `inputs` is a multiple of BATCH. */
static void linear_backward(const float* weight, feature* x, int inputs, feature* dy, int outputs,
                            float* dweight, feature* dx) {
  for (int first = 0; first < inputs; first += BATCH) {
    feature transposed[BATCH];
    for (int b = 0; b < BATCH; ++b) {
      for (int i = 0; i < BATCH; ++i) transposed[b][i] = x[first + i][b];
    }
    for (int o = 0; o < outputs; ++o) {
      weighted_sum(dy[o], 1, transposed, BATCH, dweight + o * inputs + first);
    }
  }
  for (int i = 0; i < inputs; ++i) weighted_sum(weight + i, inputs, dy, outputs, dx[i]);
}

/* Scales each sample's stream to a root mean square of 1. */
static void normalize(int layer, activations* a) {
  for (int b = 0; b < BATCH; ++b) {
    float squares = 0;
    for (int i = 0; i < WIDTH; ++i) squares += a->stream[i][b] * a->stream[i][b];
    const float scale = a->norm_scale[layer][b] = 1 / sqrtf(squares / WIDTH + 1e-6F);
    for (int i = 0; i < WIDTH; ++i) a->normed[layer][i][b] = a->stream[i][b] * scale;
  }
}

/* Adds to the stream's gradient. */
static void normalize_backward(int layer, feature* dnormed, activations* a) {
  feature* normed = a->normed[layer];
  for (int b = 0; b < BATCH; ++b) {
    float along = 0;
    for (int i = 0; i < WIDTH; ++i) along += dnormed[i][b] * normed[i][b] / WIDTH;
    for (int i = 0; i < WIDTH; ++i) {
      a->stream[i][b] += (dnormed[i][b] - along * normed[i][b]) * a->norm_scale[layer][b];
    }
  }
}

/* Where input feature `i` of sample `b` lies in the embedding table. */
static int embedding_index(const activations* a, int i, int b) {
  return a->input.samples[b][i / EMBEDDING] * EMBEDDING + i % EMBEDDING;
}

static void input_forward(const float* table, const float* projection, activations* a) {
  for (int i = 0; i < INPUTS; ++i) {
    for (int b = 0; b < BATCH; ++b) a->embedded[i][b] = table[embedding_index(a, i, b)];
  }
  linear(projection, a->embedded, INPUTS, a->stream, WIDTH);
}

static void input_backward(const float* projection, activations* a, float* dtable,
                           float* dprojection) {
  feature dembedded[INPUTS];
  linear_backward(projection, a->embedded, INPUTS, a->stream, WIDTH, dprojection, dembedded);
  memset(dtable, 0, sizeof(float) * SYMBOLS * EMBEDDING);
  for (int i = 0; i < INPUTS; ++i) {
    for (int b = 0; b < BATCH; ++b) dtable[embedding_index(a, i, b)] += dembedded[i][b];
  }
}

static void block_forward(int layer, const float* up, const float* down, activations* a) {
  feature* hidden = a->hidden[layer];
  feature change[WIDTH];
  normalize(layer, a);
  linear(up, a->normed[layer], WIDTH, hidden, HIDDEN);
  for (int i = 0; i < HIDDEN; ++i) {
    for (int b = 0; b < BATCH; ++b) hidden[i][b] = hidden[i][b] > 0 ? hidden[i][b] : 0;
  }
  linear(down, hidden, HIDDEN, change, WIDTH);
  for (int i = 0; i < WIDTH; ++i) {
    for (int b = 0; b < BATCH; ++b) a->stream[i][b] += change[i][b];
  }
}

static void block_backward(int layer, const float* up, const float* down, activations* a,
                           float* dup, float* ddown) {
  feature* hidden = a->hidden[layer];
  feature dhidden[HIDDEN];
  feature dnormed[WIDTH];
  linear_backward(down, hidden, HIDDEN, a->stream, WIDTH, ddown, dhidden);
  for (int i = 0; i < HIDDEN; ++i) {
    for (int b = 0; b < BATCH; ++b) dhidden[i][b] = hidden[i][b] > 0 ? dhidden[i][b] : 0;
  }
  linear_backward(up, a->normed[layer], WIDTH, dhidden, HIDDEN, dup, dnormed);
  normalize_backward(layer, dnormed, a);
}

static void head_forward(const float* weight, const float* bias, activations* a) {
  normalize(HEAD, a);
  linear(weight, a->normed[HEAD], WIDTH, a->logits, SYMBOLS);
  for (int s = 0; s < SYMBOLS; ++s) {
    for (int b = 0; b < BATCH; ++b) a->logits[s][b] += bias[s];
  }
}

static void head_backward(const float* weight, activations* a, float* dweight, float* dbias) {
  feature dnormed[WIDTH];
  for (int s = 0; s < SYMBOLS; ++s) {
    dbias[s] = 0;
    for (int b = 0; b < BATCH; ++b) dbias[s] += a->logits[s][b];
  }
  linear_backward(weight, a->normed[HEAD], WIDTH, a->logits, SYMBOLS, dweight, dnormed);
  memset(a->stream, 0, sizeof a->stream);
  normalize_backward(HEAD, dnormed, a);
}

void layer_forward(int layer, float* const weights[LAYER_TENSORS], activations* a) {
  if (layer == 0) {
    input_forward(weights[0], weights[1], a);
  } else if (layer == HEAD) {
    head_forward(weights[0], weights[1], a);
  } else {
    block_forward(layer, weights[0], weights[1], a);
  }
}

void layer_backward(int layer, float* const weights[LAYER_TENSORS], activations* a,
                    float* const gradients[LAYER_TENSORS]) {
  if (layer == 0) {
    input_backward(weights[1], a, gradients[0], gradients[1]);
  } else if (layer == HEAD) {
    head_backward(weights[0], a, gradients[0], gradients[1]);
  } else {
    block_backward(layer, weights[0], weights[1], a, gradients[0], gradients[1]);
  }
}

double loss_forward(activations* a, float scale) {
  double loss = 0;
  for (int b = 0; b < BATCH; ++b) {
    const int target = a->input.samples[b][CONTEXT];
    float most = a->logits[0][b];
    for (int s = 1; s < SYMBOLS; ++s) most = fmaxf(most, a->logits[s][b]);
    double total = 0;
    for (int s = 0; s < SYMBOLS; ++s) total += exp(a->logits[s][b] - most);
    loss += log(total) + most - a->logits[target][b];
    for (int s = 0; s < SYMBOLS; ++s) {
      const double probability = exp(a->logits[s][b] - most) / total;
      a->logits[s][b] = (float)(probability - (s == target)) * scale / BATCH;
    }
  }
  return loss / BATCH;
}
