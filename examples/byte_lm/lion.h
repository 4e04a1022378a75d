/* Lion, as an example of an update rule that Shardwire doesn't have. */
#ifndef BYTE_LM_LION_H
#define BYTE_LM_LION_H

#include <shardwire/shardwire.h>

/* Gives group 0 to Lion. The group must have no tensors yet. */
sw_status lion_add(sw_model* model, int32_t* rule);

/* Takes the place of sw_optimizer_step. Collective. */
sw_status lion_step(sw_optimizer* optimizer, int32_t rule);

#endif
