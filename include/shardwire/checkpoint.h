/** Checkpoints: complete or absent, checksummed, and tied to no layout.
 *
 *  A checkpoint is a folder that every rank can reach. It loads at any world size, stage, unit
 *  grouping, offload ratio and device. docs/reference/checkpoint-format.md specifies the format.
 *
 *  The slices of a tensor-parallel model (see `all_slices`) save and load together, with one path.
 *  Each has a subfolder, which loads only as that slice. The calls that take no optimizer refuse
 *  slices. */
#ifndef SHARDWIRE_CHECKPOINT_H
#define SHARDWIRE_CHECKPOINT_H

#include <shardwire/optimizer.h>

SW_BEGIN_DECLS

/** What a rank keeps in a checkpoint beside the optimizer's state: buffers, which are the model's
 *  unsharded tensors (such as running statistics), and one block of the caller's own data.
 *
 *  Values may differ between ranks; those that equal rank 0's are stored once. A rank loads what
 *  the rank of its number saved, or rank 0's if the saving job was too small to have one. */
typedef struct sw_extras sw_extras;

/** Makes extras with no buffers and no data. */
SW_API sw_status sw_extras_create(sw_extras** extras);

/** Frees the extras and their data, but not the memory of their buffers. */
SW_API sw_status sw_extras_destroy(sw_extras* extras);

/** Adds a buffer, which a save reads and a load fills. `type` is a safetensors type name, such as
 *  "F32", "I64" or "BOOL". `data` is contiguous host or device memory; it stays the caller's, and
 *  must be valid during those calls. Every rank adds the same names, types and shapes. */
SW_API sw_status sw_extras_add_buffer(sw_extras* extras, const char* name, const char* type,
                                      const int64_t* shape, int32_t dimensions, void* data);

/** Replaces the caller's data with a copy of `bytes` bytes of host memory. */
SW_API sw_status sw_extras_set_data(sw_extras* extras, const void* data, int64_t bytes);

/** Gives the caller's data, as last set or loaded. `extras` owns it, until it changes or is
 *  destroyed. */
SW_API sw_status sw_extras_get_data(sw_extras* extras, const void** data, int64_t* bytes);

/** Replaces a trained tensor's data with a copy of `bytes` bytes of host memory; 0 bytes are none.
 *  It is the part of the tensor's optimizer state that is not one value for each element, such as
 *  a rule's scalars or Adafactor's factors, and it follows that state to any world size.
 *
 *  A save stores the data of the first rank that holds some of the state: the tensor's owner under
 *  SW_RULE_WHOLE, and otherwise the rank with its first element. A load gives it to every rank that
 *  now holds some of the state, and none to the others. A save fails if only other ranks have data,
 *  and so does a load of such a state with no extras. */
SW_API sw_status sw_extras_set_tensor_data(sw_extras* extras, int32_t tensor, const void* data,
                                           int64_t bytes);

/** Gives a tensor's data, as last set or loaded; with none, `bytes` is 0. `extras` owns it, until
 *  it changes or is destroyed. */
SW_API sw_status sw_extras_get_tensor_data(sw_extras* extras, int32_t tensor, const void** data,
                                           int64_t* bytes);

enum {
  /** Save or load no optimizer state, tensor data, step counts, group settings or loss scale. A
   *  save also leaves out master weights; a load brings them up to date. Implied by
   *  SW_NO_UPDATE. */
  SW_CHECKPOINT_WEIGHTS_ONLY = 1,
  /** A save leaves out frozen tensors. A load passes over the tensors and buffers that only the
   *  model or only the checkpoint has. */
  SW_CHECKPOINT_PARTIAL = 2,
  /** A save returns once it has a snapshot in host memory, and a thread writes that. The state,
   *  the buffers and `extras` may then change. The optimizer keeps the memory (`snapshot_bytes` in
   *  its plan); with no room for it the call is SW_ERROR_MEMORY, and changes nothing.
   *
   *  Later steps commit the save when all ranks have written. These wait for it and commit it, and
   *  are then collective: the optimizer's next save, a load on its communicator, destroying either,
   *  and exit() on the thread that saved. If the save has failed, the first of them returns that
   *  error; a save or a load then does nothing else. Steps don't fail for it. */
  SW_CHECKPOINT_BACKGROUND = 4
};

/** Writes a checkpoint to the folder `path`, which is created if need be, and syncs it. An earlier
 *  checkpoint there stays whole until this one is; other files there are left alone. `flags` is 0
 *  or a bitwise or of the SW_CHECKPOINT_ constants. `extras` may be NULL. Collective, between
 *  passes; waits for `stream`, and blocks.
 *
 *  A failure on one rank is an error on all. Gradients that no step has applied yet are
 *  SW_ERROR_STATE, unless only weights are saved. */
SW_API sw_status sw_checkpoint_save(sw_optimizer* optimizer, const char* path, int32_t flags,
                                    sw_extras* extras, sw_stream* stream);

/** Waits until the optimizer's background save is committed, or returns its failure on every rank.
 *  With no such save it does nothing. Collective, between passes. */
SW_API sw_status sw_checkpoint_wait(sw_optimizer* optimizer);

/** As sw_checkpoint_wait, but does not wait for a rank that is still busy with the disk. In that
 *  case it sets `done` to 0 on every rank. Otherwise it sets it to 1, also if the save has
 *  failed. */
SW_API sw_status sw_checkpoint_poll(sw_optimizer* optimizer, int32_t* done);

/** Restores the optimizer's state, and fills the buffers and the data of `extras`, which may be
 *  NULL. `flags` is as for a save, without SW_CHECKPOINT_BACKGROUND. Tensors are matched by name,
 *  and converted between floating-point types of 16 bits or more. Unless only weights are loaded, a
 *  tensor's rule must have the saved name, and state arrays of the saved names and types; and
 *  gradients that no step has applied yet are dropped. Collective, between passes; waits for
 *  `stream`, and blocks.
 *
 *  Every rank first verifies all that it will read. So a checkpoint that is absent, damaged or made
 *  for another model is SW_ERROR_CHECKPOINT on every rank, and changes nothing. If reading fails
 *  after that, the message says that the state is partly loaded. */
SW_API sw_status sw_checkpoint_load(sw_optimizer* optimizer, const char* path, int32_t flags,
                                    sw_extras* extras, sw_stream* stream);

/** Sets the data of `extras` to what rank `rank` would load. Needs no model and no communicator. */
SW_API sw_status sw_checkpoint_read_data(const char* path, int32_t rank, sw_extras* extras);

/** Is told how far an export is, on the calling thread. A nonzero result ends the export with
 *  SW_ERROR_CALLBACK. */
typedef int32_t (*sw_progress_fn)(void* user, int64_t done_bytes, int64_t total_bytes);

/** Streams whole weights, under all their names, and rank 0's buffers to the safetensors file
 *  `file`, which appears complete or not at all. Floating-point tensors of 16 bits or more become
 *  `dtype`, from their master weights if they have another type; SW_AUTO keeps each type.
 *  `progress` may be NULL. Needs no communicator; blocks. */
SW_API sw_status sw_checkpoint_export(const char* path, const char* file, sw_dtype dtype,
                                      sw_progress_fn progress, void* user);

SW_END_DECLS

#endif
