/* Trains a byte-level language model, and reports what each rank held and sent. To learn the API,
 * read trainer.c. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "local_ranks.h"
#include "trainer.h"

typedef struct program {
  options settings;
  text source;
} program;

typedef struct summary {
  double first_loss;
  double last_loss;
  double seconds;
  /* Of each counter, the most on any rank. */
  int64_t state_bytes;
  int64_t device_bytes;
  int64_t host_bytes;
  int64_t gradient_bytes;
  int64_t all_bytes_sent;
  int64_t prefetch_hits;
  int64_t prefetch_misses;
  uint64_t checksum;
} summary;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static sw_status train(trainer* t, const program* p, summary* s) {
  const options* o = &p->settings;
  FILE* progress = t->job.rank != 0 ? NULL : o->json ? stderr : stdout;
  if (progress != NULL) {
    fprintf(progress, "Training %" PRId64 " parameters on %zu bytes of text: stage %d, %d %s\n",
            t->parameters, p->source.size, o->stage, t->job.world_size,
            t->job.world_size == 1 ? "rank" : "ranks");
  }
  const int64_t last_step = t->steps_done + o->steps;
  const int interval = o->steps < 10 ? 1 : o->steps < 1000 ? o->steps / 10 : 100;
  const double start = now();
  for (int step = 1; step <= o->steps; ++step) {
    TRY(trainer_step(t, &p->source, o->accumulate, &s->last_loss));
    if (step == 1) s->first_loss = s->last_loss;
    s->seconds = now() - start;
    if (progress != NULL && (step == 1 || step % interval == 0 || step == o->steps)) {
      fprintf(progress, "step %4" PRId64 " of %" PRId64 "   loss %.4f   %5.1f s\n", t->steps_done,
              last_step, s->last_loss, s->seconds);
      fflush(progress);
    }
  }
  return SW_OK;
}

static sw_status most_on_any_rank(trainer* t, int64_t* value) {
  return sw_all_reduce(value, value, 1, SW_INT64, SW_MAX, t->comm, NULL);
}

static sw_status read_counter(trainer* t, const char* key, int64_t* value) {
  TRY(sw_optimizer_counter(t->optimizer, key, value));
  return most_on_any_rank(t, value);
}

static sw_status read_counters(trainer* t, summary* s) {
  TRY(sw_comm_counter(t->comm, "bytes_sent", &s->all_bytes_sent));
  TRY(most_on_any_rank(t, &s->all_bytes_sent));
  TRY(read_counter(t, "state_bytes", &s->state_bytes));
  TRY(read_counter(t, "device_bytes", &s->device_bytes));
  TRY(read_counter(t, "host_bytes", &s->host_bytes));
  TRY(read_counter(t, "gradient_bytes_sent", &s->gradient_bytes));
  TRY(read_counter(t, "prefetch_hits", &s->prefetch_hits));
  return read_counter(t, "prefetch_misses", &s->prefetch_misses);
}

static void print_json(const trainer* t, const options* o, const summary* s) {
  printf("{\"parameters\": %" PRId64 ", \"ranks\": %d, \"stage\": %d, \"steps\": %" PRId64,
         t->parameters, t->job.world_size, o->stage, t->steps_done);
  printf(", \"first_loss\": %.6f, \"last_loss\": %.6f, \"seconds\": %.3f", s->first_loss,
         s->last_loss, s->seconds);
  printf(", \"state_bytes_per_rank\": %" PRId64, s->state_bytes);
  printf(", \"device_bytes_per_rank\": %" PRId64, s->device_bytes);
  printf(", \"host_bytes_per_rank\": %" PRId64, s->host_bytes);
  printf(", \"gradient_bytes_per_step\": %" PRId64, s->gradient_bytes / o->steps);
  printf(", \"prefetch_hits\": %" PRId64, s->prefetch_hits);
  printf(", \"prefetch_misses\": %" PRId64, s->prefetch_misses);
  printf(", \"checksum\": \"%016" PRIx64 "\"}\n", s->checksum);
}

static double mib(int64_t bytes) { return (double)bytes / (1 << 20); }

static void print_summary(const trainer* t, const options* o, const summary* s) {
  printf("\nLoss               %.4f -> %.4f nats a byte\n", s->first_loss, s->last_loss);
  printf("State per rank     %.1f MiB, %.2f bytes a parameter (16 without sharding)\n",
         mib(s->state_bytes), (double)s->state_bytes / (double)t->parameters);
  printf("Memory per rank    %.1f MiB on the device and %.1f MiB offloaded, with buffers\n",
         mib(s->device_bytes), mib(s->host_bytes));
  printf("Sent per step      %.1f MiB by each rank, of which %.1f MiB are gradients\n",
         mib(s->all_bytes_sent / o->steps), mib(s->gradient_bytes / o->steps));
  printf("Prefetch           %" PRId64 " hits, %" PRId64 " misses\n", s->prefetch_hits,
         s->prefetch_misses);
  printf("Weights' checksum  %016" PRIx64 "\n", s->checksum);
  if (o->save != NULL) printf("Checkpoint         %s\n", o->save);
}

static sw_status run(trainer* t, const sw_comm_config* config, const program* p) {
  const options* o = &p->settings;
  summary s = {0};
  TRY(trainer_start(t, config, o));
  TRY(train(t, p, &s));
  TRY(read_counters(t, &s));
  TRY(trainer_checksum(t, &s.checksum));
  if (o->save != NULL) TRY(trainer_save(t, o->save));
  if (t->job.rank == 0) (o->json ? print_json : print_summary)(t, o, &s);
  return SW_OK;
}

static int run_rank(sw_comm_config* config, void* user) {
  static trainer t;
  const sw_status status = run(&t, config, user);
  if (status != SW_OK) fprintf(stderr, "byte_lm: %s\n", sw_last_error());
  trainer_stop(&t);
  return status == SW_OK && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char** argv) {
  static program p;
  p.settings = parse_options(argc, argv);
  if (!read_text(p.settings.text, &p.source)) return EXIT_FAILURE;
  const int code = run_ranks(p.settings.ranks, run_rank, &p);
  free(p.source.bytes);
  return code;
}
