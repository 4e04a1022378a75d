/** Statuses, element types and the rules that hold for every call.
 *
 *  - A call that fails returns a status and leaves a message for sw_last_error(). A bad argument
 *    changes no data.
 *  - "Collective" means that every rank of the communicator makes the call, in the same order. A
 *    call that is not marked so is local.
 *  - A handle is used by one thread at a time, which may change between calls. Handles may be
 *    destroyed in any order, and destroying NULL does nothing.
 *  - In a forked child, calls on the parent's handles return SW_ERROR_FORKED, and destroying them
 *    does nothing.
 *  - A struct starts with its size. Fill it with its init function, then set the fields you need.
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

#define SW_VERSION_MAJOR 0
#define SW_VERSION_MINOR 1
#define SW_VERSION_PATCH 0

/** In a setting: let the library choose. */
#define SW_AUTO (-1)

SW_BEGIN_DECLS

typedef int32_t sw_status;
enum {
  SW_OK = 0,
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

typedef int32_t sw_dtype;
enum {
  SW_FLOAT32 = 0,
  SW_FLOAT16 = 1,
  SW_BFLOAT16 = 2,
  SW_FLOAT64 = 3,
  SW_INT32 = 4,
  SW_INT64 = 5,
  SW_UINT8 = 6,
  SW_INT8 = 7,
  SW_BOOL = 8, /**< A byte that is 0 or 1. Sum and max are "or"; product and min are "and". */
  /* The 8-bit floats are moved and stored, but never reduced or converted. */
  SW_FLOAT8_E4M3 = 9, /**< The kind with no infinities: PyTorch's float8_e4m3fn. */
  SW_FLOAT8_E5M2 = 10,
  SW_UINT32 = 11,
  SW_UINT64 = 12
};

typedef int32_t sw_op;
enum {
  SW_SUM = 0,
  SW_MIN = 1,
  SW_MAX = 2,
  SW_AVG = 3, /**< Floating-point types only. */
  SW_PROD = 4
};

typedef int32_t sw_device_kind;
enum { SW_DEVICE_HOST = 0, SW_DEVICE_CUDA = 1 };

/** Where memory lives. On the host back end both tiers are RAM, and are counted apart. */
typedef int32_t sw_tier;
enum { SW_TIER_DEVICE = 0, SW_TIER_HOST = 1 };

/** The message of this thread's last failed call. Valid until its next failed call. */
SW_API const char* sw_last_error(void);

/** The name of a status, such as "SW_ERROR_PEER", or "unknown status". The text stays valid. */
SW_API const char* sw_status_name(sw_status status);

typedef int32_t sw_log_level;
enum { SW_LOG_WARN = 1, SW_LOG_INFO = 2, SW_LOG_DEBUG = 3 };

/** Gets one message, with no newline at its end, which is valid until it returns. It runs on any
 *  thread, also the library's, but on one at a time. It must not call Shardwire. */
typedef void (*sw_log_fn)(void* user, sw_log_level level, const char* message);

/** Sends this process's log, from SW_LOG_WARN up to `level`, to `callback` instead of standard
 *  error, whatever SHARDWIRE_LOG says. NULL undoes that. Any thread; when it returns, the callback
 *  that it replaced is no longer running. */
SW_API sw_status sw_set_log_callback(sw_log_fn callback, void* user, sw_log_level level);

/** The version of the loaded library, such as "0.1.0". The library owns the text. */
SW_API sw_status sw_version(const char** version);

/** A JSON object that describes this build and machine: version, back ends and why any is off,
 *  vector target and topology. The library owns the text, which stays valid. */
SW_API sw_status sw_describe(const char** json);

SW_END_DECLS

#endif
