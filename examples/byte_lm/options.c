#include "options.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "local_ranks.h"

static const char HELP[] =
    "Trains a byte-level language model with its state sharded over ranks.\n"
    "\n"
    "  --text FILE       any bytes, up to 1 GiB (default: Shardwire's documentation)\n"
    "  --ranks N         processes to fork, when no launcher has started them (default 2)\n"
    "  --stage S         ZeRO stage 1, 2 or 3 (default 3)\n"
    "  --accumulate G    backward passes in each step (default 1)\n"
    "  --steps N         steps to run; with --resume, N more (default 200)\n"
    "  --offload RATIO   the share of optimizer state in host memory, 0 to 1 (default 0)\n"
    "  --lion            train with Lion, a rule of the program's own, instead of AdamW\n"
    "  --save DIR        write a checkpoint at the end\n"
    "  --resume DIR      start from a checkpoint, saved with any ranks, stage and ratio\n"
    "  --json            print only one JSON object on standard output\n";

__attribute__((noreturn, format(printf, 1, 2))) static void refuse(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fputs("byte_lm: ", stderr);
  vfprintf(stderr, format, values);
  fputs("; see --help\n", stderr);
  va_end(values);
  exit(2);
}

static int parse_count(const char* flag, int most) {
  char* end = NULL;
  const long value = strtol(optarg, &end, 10);
  if (*end != '\0' || value < 1 || value > most) {
    refuse("%s must be a whole number from 1 to %d, not '%s'", flag, most, optarg);
  }
  return (int)value;
}

static double parse_ratio(const char* flag) {
  char* end = NULL;
  const double value = strtod(optarg, &end);
  if (end == optarg || *end != '\0' || !(value >= 0 && value <= 1)) {
    refuse("%s must be a number from 0 to 1, not '%s'", flag, optarg);
  }
  return value;
}

static const char* parse_path(const char* flag) {
  if (*optarg == '\0') refuse("%s needs a path", flag);
  return optarg;
}

options parse_options(int argc, char** argv) {
  static const struct option flags[] = {
      {"text", required_argument, NULL, 't'},  {"ranks", required_argument, NULL, 'w'},
      {"stage", required_argument, NULL, 's'}, {"accumulate", required_argument, NULL, 'g'},
      {"steps", required_argument, NULL, 'n'}, {"offload", required_argument, NULL, 'o'},
      {"save", required_argument, NULL, 'c'},  {"resume", required_argument, NULL, 'r'},
      {"lion", no_argument, NULL, 'l'},        {"json", no_argument, NULL, 'j'},
      {"help", no_argument, NULL, 'h'},        {NULL, 0, NULL, 0}};
  options o = {.ranks = default_ranks(2), .stage = 3, .accumulate = 1, .steps = 200};
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
    if (flag == 'w' && under_launcher()) refuse("--ranks: the launcher has started the ranks");
    if (flag == 'w') o.ranks = parse_count("--ranks", MAX_LOCAL_RANKS);
    if (flag == 't') o.text = parse_path("--text");
    if (flag == 's') o.stage = parse_count("--stage", 3);
    if (flag == 'g') o.accumulate = parse_count("--accumulate", 1000000);
    if (flag == 'n') o.steps = parse_count("--steps", 1000000000);
    if (flag == 'o') o.offload = parse_ratio("--offload");
    if (flag == 'c') o.save = parse_path("--save");
    if (flag == 'r') o.resume = parse_path("--resume");
    if (flag == 'l') o.lion = 1;
    if (flag == 'j') o.json = 1;
    if (flag == '?') refuse("the command line is not understood"); /* getopt has said why. */
    if (flag == 'h') exit(fputs(HELP, stdout) < 0);
  }
  if (optind < argc) refuse("unexpected argument '%s'", argv[optind]);
  return o;
}
