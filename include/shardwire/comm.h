/** Communicators: the ranks of a job, their device, and how failures reach them.
 *
 *  A communication failure poisons the communicator on every rank: each later call returns the
 *  first error, and only destroying it remains. */
#ifndef SHARDWIRE_COMM_H
#define SHARDWIRE_COMM_H

#include <shardwire/types.h>

SW_BEGIN_DECLS

/** A communicator: this rank's membership of a job, on one device. */
typedef struct sw_comm sw_comm;

/** The caller's own all-gather on the host, such as MPI's, through which ranks find each other. It
 *  puts the `bytes` bytes at each rank's `mine` at `all` on every rank, in rank order. Returns 0 on
 *  success. */
typedef int32_t (*sw_allgather_fn)(void* user, const void* mine, void* all, int64_t bytes);

/** The settings of sw_comm_create. A number that may be SW_AUTO is so by default, and pointers are
 *  NULL. */
typedef struct sw_comm_config {
  size_t size; /**< The size of the caller's struct, which the library sets. */
  /** This process's number in the job, from 0. With SW_AUTO here and in `world_size`, both come
   *  from the launcher's environment. With no launcher there is one rank. */
  int32_t rank;
  int32_t world_size;    /**< The number of ranks, or SW_AUTO. */
  sw_device_kind device; /**< SW_DEVICE_HOST (the default) or SW_DEVICE_CUDA. */
  /** The CUDA device. SW_AUTO: the local rank, modulo the number of devices. */
  int32_t device_index;
  /** CPU threads for this rank's kernels. SW_AUTO: SHARDWIRE_THREADS, or its share of cores. */
  int32_t threads;
  /** Seconds to wait for a rank that is alive but absent. SW_AUTO: SHARDWIRE_TIMEOUT, or 600. */
  double timeout;
  /** Tells this job from others. NULL: derived from the launcher's environment. */
  const char* job;
  /** "host:port" of rank 0, for a job on several machines. NULL: SHARDWIRE_ADDR. */
  const char* address;
  /** The secret that admits a rank at `address`. NULL: SHARDWIRE_TOKEN. */
  const char* token;
  /** Replaces `job`, `address` and `token`. Called during creation only, on the calling thread. */
  sw_allgather_fn allgather;
  void* allgather_user; /**< The first argument of `allgather`. */
  /** An ncclComm_t of the same ranks to use instead of making one. It stays the caller's. */
  void* nccl_comm;
  /** If set, every wait, creation included, polls this word and aborts once it is nonzero. A signal
   *  handler may set it. It must outlive the communicator and those split from it. */
  const volatile int32_t* cancel;
} sw_comm_config;

/** Fills `config`, of which the caller has `size` bytes, with the defaults. */
SW_API sw_status sw_comm_config_init(sw_comm_config* config, size_t size);

/** Joins the job; NULL means the default config. Collective; blocks until all ranks have joined.
 *  Strings are copied. A process may make several communicators, in the same order on all ranks. */
SW_API sw_status sw_comm_create(const sw_comm_config* config, sw_comm** comm);

/** Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by rank.
 *  A negative color gets NULL. Collective; blocks. */
SW_API sw_status sw_comm_split(sw_comm* comm, int32_t color, int32_t key, sw_comm** child);

/** Poisons the communicator on every rank with `reason` (which may be NULL), and ends blocked
 *  calls. May be called from any thread. Does not block. */
SW_API sw_status sw_comm_abort(sw_comm* comm, const char* reason);

/** Returns the error that poisoned the communicator, or SW_OK. Any thread; does not block. */
SW_API sw_status sw_comm_check(sw_comm* comm);

/** Lets queued collectives end, and leaves the job. Always returns. Memory that was made from the
 *  communicator stays valid until its own handle is destroyed. SW_ERROR_TIMEOUT means that `comm`
 *  is gone, but NCCL still uses the borrowed `nccl_comm`, which must then not be freed. */
SW_API sw_status sw_comm_destroy(sw_comm* comm);

/** What sw_comm_get_info tells about a communicator. */
typedef struct sw_comm_info {
  size_t size;           /**< The size of the caller's struct, which the library sets. */
  int32_t rank;          /**< This rank's number, from 0. */
  int32_t world_size;    /**< The number of ranks. */
  int32_t local_rank;    /**< This rank's number among those on its machine. */
  int32_t local_size;    /**< The number of ranks on its machine. */
  sw_device_kind device; /**< The back end. */
  int32_t device_index;  /**< On CUDA, the number of this rank's device. */
  int32_t threads;       /**< CPU threads for this rank's kernels. */
  const char* transport; /**< "shm", "tcp", "ucx" or "nccl". The library owns the text. */
} sw_comm_info;

/** Fills `info`, of which the caller has `size` bytes. */
SW_API sw_status sw_comm_get_info(sw_comm* comm, sw_comm_info* info, size_t size);

/** Reads a counter, such as "calls" or "bytes_sent". An unknown key is an error. */
SW_API sw_status sw_comm_counter(sw_comm* comm, const char* key, int64_t* value);

/** The key of counter number `index`, or NULL past the last. The library owns the text. */
SW_API sw_status sw_comm_counter_key(sw_comm* comm, int32_t index, const char** key);

SW_END_DECLS

#endif
