#ifndef BYTE_LM_RANDOM_H
#define BYTE_LM_RANDOM_H

#include <stdint.h>

/* Random bits that depend on the arguments alone, so that resuming needs no generator's state. */
static inline uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed * 0xD1342543DE82EF95 + index + 1;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 31)) * 0x9E3779B97F4A7C15;
  return bits ^ (bits >> 32);
}

#endif
