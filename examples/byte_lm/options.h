#ifndef BYTE_LM_OPTIONS_H
#define BYTE_LM_OPTIONS_H

typedef struct options {
  const char* text; /* These three may be NULL. */
  const char* save;
  const char* resume;
  int ranks;
  int stage;
  int accumulate;
  int steps;
  double offload;
  int lion;
  int json;
} options;

/* Exits after printing the help, or what is wrong. */
options parse_options(int argc, char** argv);

#endif
