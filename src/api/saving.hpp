// Background saves end before what they rely on does: their optimizer, its communicators, and the
// process.
#pragma once

#include "api/training.hpp"

namespace sw::api {

// From now on the optimizer may have a background save.
void track_saves(sw_optimizer& optimizer);
void untrack_saves(sw_optimizer& optimizer);

// Collective if there is a save to end. It throws the first failure once all have ended.
void finish_saves_on(const Communicator& comm);

}  // namespace sw::api
