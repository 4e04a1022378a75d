/** Update rules of the caller's own, such as Lion or Muon.
 *
 *  The caller does only the arithmetic, on fp32 master weights and gradients. The library keeps the
 *  rule's state arrays, clips, divides out the loss scale, skips an overflow, offloads and saves.
 *  An update is sw_optimizer_begin_update, then sw_optimizer_next_batch until no pieces are left,
 *  and then sw_optimizer_end_update.
 *
 *  A rule serves some parameter groups, and the config's algorithm serves the others. With several
 *  rules, a step is one update for each, in any order, where sw_optimizer_step is the algorithm's.
 *  The first takes the norm of all gradients, for clipping and to find an overflow, so edit them
 *  before it. It may also move the loss scale, while the gradients keep the old one. Each update
 *  uses up its own gradients, and a backward pass is refused until all are used up or cleared. With
 *  clipping or a dynamic loss scale, an overflow skips the rest of the step; otherwise only the
 *  rule that has it. */
#ifndef SHARDWIRE_RULE_H
#define SHARDWIRE_RULE_H

#include <shardwire/optimizer.h>

SW_BEGIN_DECLS

enum {
  /** A flag of sw_model_add_rule: the rule needs whole tensors. Each has one rank as its owner,
   *  which keeps its state, and owners get about equal numbers of elements. Without this flag, each
   *  rank updates its own shards. */
  SW_RULE_WHOLE = 1
};

/** Adds a rule for the `count` parameter groups at `groups`, which have no tensors yet, and gives
 *  its number at `rule`. `flags` is 0 or SW_RULE_WHOLE. Checkpoints know the rule by its `name`. A
 *  unit's tensors of different rules lie in different partitioned buffers. A model has at most 64
 *  rules. */
SW_API sw_status sw_model_add_rule(sw_model* model, const char* name, int32_t flags,
                                   const int32_t* groups, int32_t count, int32_t* rule);

/** Gives the rule a state array: one more value for each element of its tensors, which starts as
 *  zero. A rule has at most 64 arrays. "weights", "gradient" and "master" are the library's
 *  names. */
SW_API sw_status sw_model_add_state(sw_model* model, int32_t rule, const char* name,
                                    sw_dtype dtype);

/** Which of its rule's tensors an update hands out. */
typedef int32_t sw_update_scope;
enum {
  SW_UPDATE_USED = 0, /**< The tensors that any rank gave a gradient for. */
  SW_UPDATE_ALL = 1,  /**< Also the others, with no gradient. */
  /** All of them, with no gradient, as for swapping in an average. This is no step: it leaves the
   *  gradients, the counts of steps and the loss scale alone. */
  SW_UPDATE_EDIT = 2
};

/** The settings of sw_optimizer_begin_update. */
typedef struct sw_update_config {
  size_t size;           /**< The size of the caller's struct, which the library sets. */
  sw_update_scope scope; /**< The default is SW_UPDATE_USED. */
  /** NULL (the default): finish and clip the gradients, as sw_optimizer_step does. Otherwise they
   *  are finished already, and are multiplied by the value here, as in sw_optimizer_apply. */
  const double* scale;
  /** Any number that stands for the rule's settings, such as its learning rate (default 0). Ranks
   *  that give different ones get SW_ERROR_MISMATCH. */
  int64_t settings_hash;
} sw_update_config;

/** Fills `config`, of which the caller has `size` bytes, with the defaults. */
SW_API sw_status sw_update_config_init(sw_update_config* config, size_t size);

/** Begins a rule's update. NULL means the default config. `result` has `size` bytes, or is NULL.
 *  A skipped update has no batches. Until sw_optimizer_end_update, change weights only through the
 *  pieces; passes, steps, checkpoints and calls that read or set weights are refused. Give all
 *  calls of an update one stream. Collective, between passes; blocks. */
SW_API sw_status sw_optimizer_begin_update(sw_optimizer* optimizer, int32_t rule,
                                           const sw_update_config* config, sw_step_result* result,
                                           size_t size, sw_stream* stream);

/** Takes the last batch back, and tells how many pieces the next one has: 0 if there is none. Work
 *  put on `stream` afterwards sees them, and the CPU may use those in the host tier at once. Ranks
 *  get different numbers of batches, but for a rule of whole tensors they wait for each other. */
SW_API sw_status sw_optimizer_next_batch(sw_optimizer* optimizer, int32_t* pieces,
                                         sw_stream* stream);

/** The elements [begin, begin + count) of one flattened tensor, for the caller to update in place.
 *  A tensor has at most one piece in a batch. Its addresses last until the next batch. */
typedef struct sw_piece {
  size_t size;     /**< The size of the caller's struct, which the library sets. */
  int32_t tensor;  /**< The tensor's number in the model. */
  int32_t group;   /**< Its parameter group. */
  int64_t begin;   /**< The index of the piece's first element in the tensor. */
  int64_t count;   /**< The number of elements in each array below. */
  int64_t step;    /**< How many gradients the tensor has been updated with, this one too. */
  float* weights;  /**< The master weights. */
  float* gradient; /**< Clipped and unscaled, or NULL. The caller may overwrite it. */
  /** The rule's state arrays, in the order in which they were added. */
  void* const* state;
  /** Where the weights and the gradient lie. Whole tensors are always brought to the device. */
  sw_tier tier;
  /** Where the state arrays lie: in `tier`, except for a whole tensor whose state is offloaded. */
  sw_tier state_tier;
} sw_piece;

/** Gives piece number `index` of the batch. The caller has `size` bytes at `piece`. */
SW_API sw_status sw_optimizer_get_piece(sw_optimizer* optimizer, int32_t index, sw_piece* piece,
                                        size_t size);

/** Makes the new master weights the weights, and uses up the rule's gradients. Collective. Work put
 *  on `stream` afterwards sees the new weights. If this rank has not asked for all of its batches,
 *  the update still ends, with those unchanged, and the result here is SW_ERROR_STATE. */
SW_API sw_status sw_optimizer_end_update(sw_optimizer* optimizer, sw_stream* stream);

/** Gives what this rank keeps in `tier` of a trained tensor's state. `name` is that of one of its
 *  rule's arrays, "moment1" or "moment2" of the config's algorithm, or "master". The memory lasts
 *  as long as the optimizer. Master weights are only for reading. They take up the edits so far, so
 *  undoing one afterwards no longer restores their precision. State on disk has no address, and is
 *  SW_ERROR_STATE. Work put on `stream` afterwards sees the values; synchronize it before the CPU
 *  uses them. */
SW_API sw_status sw_optimizer_state_shard(sw_optimizer* optimizer, int32_t tensor, const char* name,
                                          sw_tier tier, sw_shard* shard, sw_stream* stream);

/** Copies all that this rank keeps of one of a tensor's arrays to host memory, in the array's own
 *  type, from both tiers and from disk. `name` is as in sw_optimizer_state_shard. `bytes` must be
 *  the size of the copy, which has the `state_count` elements of sw_tensor_info, or `shard_count`
 *  for "master". Outside an update; blocks. */
SW_API sw_status sw_optimizer_read_array(sw_optimizer* optimizer, int32_t tensor, const char* name,
                                         void* values, int64_t bytes, sw_stream* stream);

/** The reverse of sw_optimizer_read_array. It refuses "master", which sw_optimizer_write_state
 *  sets. */
SW_API sw_status sw_optimizer_write_array(sw_optimizer* optimizer, int32_t tensor, const char* name,
                                          const void* values, int64_t bytes, sw_stream* stream);

SW_END_DECLS

#endif
