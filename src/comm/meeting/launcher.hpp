#pragma once

#include <shardwire/comm.h>

#include "base/settings.hpp"
#include "comm/meeting/bootstrap.hpp"

namespace sw {

// Fills in what the config leaves open from the settings and from the environment of torchrun,
// deepspeed, Open MPI, MPICH or srun, and refuses what can't work.
JobOptions resolve_job(const sw_comm_config& config, const Settings& settings);

}  // namespace sw
