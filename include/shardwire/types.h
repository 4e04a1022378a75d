/** Statuses, element types and the rules that hold for every call.
 *
 *  - A call that fails returns a status and leaves a message for sw_last_error(). A bad argument
 *    changes no data.
 *  - "Collective" means that every rank of the communicator makes the call, in the same order. A
 *    call that is not marked so is local. W is the number of ranks.
 *  - A handle comes from a create function, and the caller frees it with the matching destroy
 *    function. Handles may be destroyed in any order, and destroying NULL does nothing.
 *  - A handle is used by one thread at a time, which may change between calls.
 *  - In a forked child, calls on the parent's handles return SW_ERROR_FORKED, and destroying them
 *    does nothing.
 *  - Every struct but sw_shard and sw_gather_memory starts with its size, so that it can grow at
 *    its end. Fill one that the library reads with its init function, and then set the fields that
 *    you need. For one that the library fills, give its `sizeof` beside it.
 *  - Counts are in elements, unless the name says bytes. */
#ifndef SHARDWIRE_TYPES_H
#define SHARDWIRE_TYPES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define SW_BEGIN_DECLS extern "C" {
#define SW_END_DECLS }
#else
#define SW_BEGIN_DECLS
#define SW_END_DECLS
#endif

#define SW_API __attribute__((visibility("default")))

/** The major version of these headers. sw_version gives that of the loaded library. */
#define SW_VERSION_MAJOR 0
/** The minor version of these headers. */
#define SW_VERSION_MINOR 2
/** The patch version of these headers. */
#define SW_VERSION_PATCH 0

/** In a setting: let the library choose. */
#define SW_AUTO (-1)

SW_BEGIN_DECLS

/** The result of a call. */
typedef int32_t sw_status;
enum {
  SW_OK = 0,                /**< The call succeeded. */
  SW_ERROR_ARGUMENT = 1,    /**< A bad argument or setting. */
  SW_ERROR_STATE = 2,       /**< A call out of order. */
  SW_ERROR_MEMORY = 3,      /**< An allocation failed, or would pass a limit. */
  SW_ERROR_UNAVAILABLE = 4, /**< This build or machine lacks what the call needs. */
  SW_ERROR_SYSTEM = 5,      /**< The operating system refused. */
  SW_ERROR_DEVICE = 6,      /**< CUDA or NCCL failed. */
  SW_ERROR_MISMATCH = 7,    /**< Ranks disagree on a call. */
  SW_ERROR_PEER = 8,        /**< Another rank exited, failed or can't be reached. */
  SW_ERROR_TIMEOUT = 9,     /**< Another rank did not arrive in time. */
  SW_ERROR_ABORTED = 10,    /**< The communicator was aborted, cancelled or destroyed. */
  SW_ERROR_FORKED = 11,     /**< The handle belongs to the parent of this process. */
  SW_ERROR_CHECKPOINT = 12, /**< A checkpoint is damaged, absent or does not fit the model. */
  SW_ERROR_CALLBACK = 13,   /**< One of the caller's callbacks failed. */
  SW_ERROR_NUMERIC = 14,    /**< Gradients overflow even at the smallest loss scale. */
  SW_ERROR_INTERNAL = 15    /**< A fault in Shardwire. */
};

/** The type of a buffer's or a tensor's elements. */
typedef int32_t sw_dtype;
enum {
  SW_FLOAT32 = 0,  /**< IEEE single precision (fp32). */
  SW_FLOAT16 = 1,  /**< IEEE half precision (fp16). */
  SW_BFLOAT16 = 2, /**< The upper half of an fp32 (bf16). */
  SW_FLOAT64 = 3,  /**< IEEE double precision. */
  SW_INT32 = 4,    /**< A signed 32-bit integer. */
  SW_INT64 = 5,    /**< A signed 64-bit integer. */
  SW_UINT8 = 6,    /**< An unsigned byte. */
  SW_INT8 = 7,     /**< A signed byte. */
  SW_BOOL = 8,     /**< A byte that is 0 or 1. Sum and max are "or"; product and min are "and". */
  /** PyTorch's float8_e4m3fn, which has no infinities. It is moved and stored, but never reduced or
   *  converted. */
  SW_FLOAT8_E4M3 = 9,
  SW_FLOAT8_E5M2 = 10, /**< PyTorch's float8_e5m2. It too is only moved and stored. */
  SW_UINT32 = 11,      /**< An unsigned 32-bit integer. */
  SW_UINT64 = 12       /**< An unsigned 64-bit integer. */
};

/** How a reduction combines the ranks' values of each element. */
typedef int32_t sw_op;
enum {
  SW_SUM = 0, /**< Their sum. */
  SW_MIN = 1, /**< The smallest. */
  SW_MAX = 2, /**< The largest. */
  SW_AVG = 3, /**< Their mean. Floating-point types only. */
  SW_PROD = 4 /**< Their product. */
};

/** The back end: where a communicator's buffers lie and its work runs. */
typedef int32_t sw_device_kind;
enum {
  SW_DEVICE_HOST = 0, /**< The CPU and its memory. */
  SW_DEVICE_CUDA = 1  /**< An NVIDIA GPU. */
};

/** Where memory lives. On the host back end both tiers are RAM, and are counted apart. */
typedef int32_t sw_tier;
enum {
  SW_TIER_DEVICE = 0, /**< The memory of the communicator's device. */
  SW_TIER_HOST = 1    /**< Pinned host memory, which holds what is offloaded. */
};

/** Returns the message of this thread's last failed call, which is valid until its next one. */
SW_API const char* sw_last_error(void);

/** Returns the name of a status, such as "SW_ERROR_PEER", or "unknown status". The library owns the
 *  text, which stays valid. */
SW_API const char* sw_status_name(sw_status status);

/** How much is logged. Each level includes those before it. */
typedef int32_t sw_log_level;
enum {
  SW_LOG_WARN = 1, /**< Things that went wrong or may, but fail no call. */
  SW_LOG_INFO = 2, /**< What the library has chosen, such as a transport. */
  SW_LOG_DEBUG = 3 /**< Details for finding a fault. */
};

/** Gets one message, with no newline at its end, which is valid until it returns. It runs on any
 *  thread, also the library's, but on one at a time. It must not call Shardwire. */
typedef void (*sw_log_fn)(void* user, sw_log_level level, const char* message);

/** Sends this process's log, from SW_LOG_WARN up to `level`, to `callback` instead of standard
 *  error, whatever SHARDWIRE_LOG says. The callback gets `user`. A NULL callback undoes that. Any
 *  thread; when it returns, the callback that it replaced is no longer running. */
SW_API sw_status sw_set_log_callback(sw_log_fn callback, void* user, sw_log_level level);

/** Gives the version of the loaded library, as "major.minor.patch". The library owns the text. */
SW_API sw_status sw_version(const char** version);

/** Gives a JSON object that describes this build and machine: version, back ends and why any is
 *  off, vector target and topology. The library owns the text, which stays valid. */
SW_API sw_status sw_describe(const char** json);

SW_END_DECLS

#endif
