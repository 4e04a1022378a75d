#include "local_ranks.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* After a rank has failed, the others get this long to say what they saw. */
enum { GRACE_SECONDS = 3 };

int under_launcher(void) { return default_ranks(1) != 1; }

int default_ranks(int usual) {
  /* Launchers nest, so the innermost comes first. A size of 1 may just be inherited, which the
   * library must get to see. */
  const char* sizes[] = {getenv("RANK") ? getenv("WORLD_SIZE") : NULL,
                         getenv("OMPI_COMM_WORLD_SIZE"), getenv("PMI_SIZE"),
                         getenv("SLURM_STEP_NUM_TASKS")};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; ++i) {
    if (sizes[i] == NULL || *sizes[i] == '\0') continue;
    usual = (int)strtol(sizes[i], NULL, 10);
    if (usual != 1) break;
  }
  return usual;
}

static int wait_for_ranks(pid_t* pids, int count, int result) {
  const struct timespec moment = {0, 10 * 1000 * 1000};
  int moments_left = GRACE_SECONDS * 100;
  for (int running = count; running > 0;) {
    int status = 0;
    const pid_t pid = waitpid(-1, &status, result == 0 ? 0 : WNOHANG);
    if (pid < 0) return EXIT_FAILURE;
    if (pid == 0) {
      nanosleep(&moment, NULL);
      --moments_left;
    }
    for (int rank = 0; rank < count; ++rank) {
      if (pids[rank] == 0) continue;
      if (pids[rank] == pid) {
        pids[rank] = 0;
        --running;
        if (result == 0) result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
      } else if (moments_left == 0) {
        kill(pids[rank], SIGKILL);
      }
    }
  }
  return result;
}

int run_ranks(int count, rank_main body, void* user) {
  sw_comm_config config;
  if (sw_comm_config_init(&config, sizeof config) != SW_OK) return EXIT_FAILURE;
  if (under_launcher()) return body(&config, user);

  const pid_t parent = getpid();
  char job[64];
  snprintf(job, sizeof job, "local-%ld-%ld", (long)parent, (long)time(NULL));
  config.job = job;
  config.world_size = count;

  pid_t pids[MAX_LOCAL_RANKS];
  signal(SIGCHLD, SIG_DFL); /* If it were ignored, exit codes would be lost. */
  fflush(NULL);
  for (int rank = 0; rank < count; ++rank) {
    pids[rank] = fork();
    if (pids[rank] < 0) {
      perror("can't start a rank");
      return wait_for_ranks(pids, rank, EXIT_FAILURE);
    }
    if (pids[rank] == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      config.rank = rank;
      exit(getppid() == parent ? body(&config, user) : EXIT_FAILURE);
    }
  }
  return wait_for_ranks(pids, count, 0);
}
