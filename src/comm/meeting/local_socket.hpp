// Passing an open file to the ranks of this machine, through a Unix socket.
#pragma once

#include <functional>

#include "base/descriptor.hpp"
#include "comm/meeting/bootstrap.hpp"

namespace sw::local {

// Gives every rank a copy of the file that `make` returns on rank `owner`, which may differ from
// machine to machine. Collective.
Descriptor share_file(Bootstrap& bootstrap, int rank, int size, const WaitLimits& limits,
                      const std::function<Descriptor()>& make, int owner = 0);

}  // namespace sw::local
