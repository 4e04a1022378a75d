/* Lets a program start its own ranks when no launcher has. */
#ifndef SHARDWIRE_EXAMPLES_LOCAL_RANKS_H
#define SHARDWIRE_EXAMPLES_LOCAL_RANKS_H

#include <shardwire/comm.h>

SW_BEGIN_DECLS

#define MAX_LOCAL_RANKS 256

/* One rank's work: joins the job with `config`, and returns an exit code. */
typedef int (*rank_main)(sw_comm_config* config, void* user);

/* Whether torchrun, mpirun or srun started this process as one of several. A lone task, such as a
 * shell from `srun --pty`, is free to fork ranks. */
int under_launcher(void);

/* The ranks to run when the user names no number: those of the launcher, or else `usual`. */
int default_ranks(int usual);

/* Under a launcher, runs `body` here. Otherwise runs it in `count` forked processes, which never
 * outlive this one. Returns the first exit code that is not 0. */
int run_ranks(int count, rank_main body, void* user);

SW_END_DECLS

#endif
