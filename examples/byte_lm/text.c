#include "text.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "random.h"

enum { CHUNK_BYTES = 1 << 20, MAX_TEXT_BYTES = 1 << 30 };

/* Returns what went wrong, or NULL. */
static const char* append_stream(FILE* file, text* out) {
  static const char too_long[] = "it is longer than 1 GiB";
  struct stat status;
  if (fstat(fileno(file), &status) == 0 && status.st_size > MAX_TEXT_BYTES) return too_long;
  while (!feof(file)) {
    uint8_t* grown = realloc(out->bytes, out->size + CHUNK_BYTES);
    if (grown == NULL) return strerror(ENOMEM);
    out->bytes = grown;
    out->size += fread(grown + out->size, 1, CHUNK_BYTES, file);
    if (ferror(file)) return strerror(errno);
    if (out->size > MAX_TEXT_BYTES) return too_long;
  }
  return out->size == 0 ? "it is empty" : NULL;
}

static int append_file(const char* path, text* out) {
  FILE* file = fopen(path, "rb");
  const char* problem = file == NULL ? strerror(errno) : append_stream(file, out);
  if (file != NULL) fclose(file);
  if (problem != NULL) fprintf(stderr, "byte_lm: can't train on %s: %s\n", path, problem);
  return problem == NULL;
}

static int append_documentation(text* out) {
  glob_t pages = {0};
  /* With no pages at all, the first pattern stays as a path, for the error to name. */
  glob(PROJECT_FOLDER "/docs/*.md", GLOB_NOCHECK, NULL, &pages);
  glob(PROJECT_FOLDER "/docs/*/*.md", GLOB_APPEND, NULL, &pages);
  int succeeded = pages.gl_pathc > 0;
  for (size_t i = 0; succeeded && i < pages.gl_pathc; ++i) {
    succeeded = append_file(pages.gl_pathv[i], out);
  }
  globfree(&pages);
  return succeeded;
}

int read_text(const char* path, text* out) {
  *out = (text){NULL, 0};
  if (path != NULL ? append_file(path, out) : append_documentation(out)) return 1;
  free(out->bytes);
  return 0;
}

void sample_batch(const text* source, int64_t step, int pass, int rank, batch* out) {
  const uint64_t seed = random_bits(random_bits(step, pass), rank);
  for (int b = 0; b < BATCH; ++b) {
    const size_t start = random_bits(seed, b) % source->size;
    for (int i = 0; i <= CONTEXT; ++i) {
      out->samples[b][i] = source->bytes[(start + i) % source->size];
    }
  }
}
