/** The whole Shardwire C API. */
#ifndef SHARDWIRE_SHARDWIRE_H
#define SHARDWIRE_SHARDWIRE_H

#include <shardwire/checkpoint.h>
#include <shardwire/collectives.h>
#include <shardwire/comm.h>
#include <shardwire/memory.h>
#include <shardwire/model.h>
#include <shardwire/optimizer.h>
#include <shardwire/partition.h>
#include <shardwire/reducer.h>
#include <shardwire/rule.h>
#include <shardwire/staging.h>
#include <shardwire/types.h>

#endif
