/** A model's description: its tensors, in units. It holds no values and needs no communicator.
 *
 *  A unit is what a framework gathers together, such as a transformer block. Its tensors of one
 *  type, frozen ones apart from trained ones, lie end to end in one partitioned buffer, which is
 *  padded to W equal shards. Units, tensors and buffers are numbered from 0 as they are added.
 *
 *  Limits: 2^20 units, 2^22 tensors, 16 dimensions, 2^48 elements in all, and names of 4096 bytes
 *  of UTF-8. */
#ifndef SHARDWIRE_MODEL_H
#define SHARDWIRE_MODEL_H

#include <shardwire/types.h>

SW_BEGIN_DECLS

/** A model's description, from which partitions, reducers and optimizers are made. */
typedef struct sw_model sw_model;

/** In place of a parameter group: the tensor gets no gradient and no optimizer state. */
#define SW_FROZEN (-1)

enum {
  /** A flag of sw_model_add_unit. The unit stays entered while the others run, as a model's root
   *  does. It gets memory of its own, outside the prefetch and bucket budgets. */
  SW_UNIT_OUTER = 1
};

/** Makes an empty model. Its tensors and shards start at multiples of `alignment` elements, a power
 *  of two up to 4096. SW_AUTO is 64. With 1, a lone tensor of N elements has shards of ceil(N /
 *  W). */
SW_API sw_status sw_model_create(int64_t alignment, sw_model** model);

/** Adds a unit, and gives its number at `unit`. `name` appears in errors and traces, with that
 *  number if it is not the first of that name. `flags` is 0 or SW_UNIT_OUTER. */
SW_API sw_status sw_model_add_unit(sw_model* model, const char* name, int32_t flags, int32_t* unit);

/** Adds a tensor with a name of its own to `unit`, and gives its number at `tensor`. `group` is its
 *  parameter group (tensors that share settings such as a learning rate), or SW_FROZEN. A trained
 *  tensor is fp32, fp16 or bf16. A shape may be empty (a scalar) or hold zeros. */
SW_API sw_status sw_model_add_tensor(sw_model* model, int32_t unit, const char* name,
                                     sw_dtype dtype, const int64_t* shape, int32_t dimensions,
                                     int32_t group, int32_t* tensor);

/** Gives a tied tensor one more name, for checkpoints. */
SW_API sw_status sw_model_add_alias(sw_model* model, int32_t tensor, const char* name);

/** Says that every slice of a tensor-parallel model has the whole tensor, with the same weights and
 *  gradients, so that norms count it once. It has no effect unless the optimizer's config sets
 *  `all_slices`. */
SW_API sw_status sw_model_mark_replicated(sw_model* model, int32_t tensor);

/** Frees the model. Objects that were made from it keep their own copy. */
SW_API sw_status sw_model_destroy(sw_model* model);

/** The elements [begin, begin + count) of one flattened tensor, which this rank owns. */
typedef struct sw_shard {
  int64_t begin; /**< The index of the first one in the tensor. */
  int64_t count; /**< How many there are, which may be 0. */
  void* data;    /**< The library's memory, valid as long as its owner. NULL when count is 0. */
  sw_tier tier;  /**< Where `data` lies. */
} sw_shard;

SW_END_DECLS

#endif
