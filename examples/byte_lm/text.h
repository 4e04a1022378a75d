/* The training data: any bytes at all. */
#ifndef BYTE_LM_TEXT_H
#define BYTE_LM_TEXT_H

#include <stddef.h>

#include "network.h"

typedef struct text {
  uint8_t* bytes; /* From malloc. */
  size_t size;
} text;

/* Reads a file, or with NULL the project's documentation. Says why if it can't, and returns 0. */
int read_text(const char* path, text* out);

/* The batch for one pass of one rank. Samples wrap around, so that any length will do. */
void sample_batch(const text* source, int64_t step, int pass, int rank, batch* out);

#endif
