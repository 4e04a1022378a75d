#include "comm/meeting/launcher.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <span>

#include "base/error.hpp"
#include "comm/health/roster.hpp"

namespace sw {
namespace {

constexpr double kMaxTimeout = 1e9;
constexpr std::size_t kMaxName = 4096;

int read_number(const char* variable) {
  const std::string text = environment(variable);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc{} && end == text.data() + text.size() && value >= 0, variable,
          " is \"", text, "\", but a whole number is expected");
  return value;
}

bool is_set(const char* variable) { return !environment(variable).empty(); }

std::string join_values(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* variable : variables) {
    if (is_set(variable)) text += cat(" ", environment(variable));
  }
  return text;
}

// MPICH names no job, so the pid of its proxy, which made the sockets of a machine's ranks, stands
// for one. Unlike the parent's pid, it stays the same through wrapper scripts.
std::string mpich_proxy() {
  if (!is_set("PMI_FD")) return join_values({"PMI_PORT"});
  ucred proxy{};
  socklen_t size = sizeof proxy;
  if (getsockopt(read_number("PMI_FD"), SOL_SOCKET, SO_PEERCRED, &proxy, &size) != 0) return "";
  return cat(" ", proxy.pid);
}

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_size;  // Null if the launcher gives the number of machines instead.
  std::string (*job)(bool one_machine);

  [[nodiscard]] bool present() const { return is_set(rank) && is_set(size); }
  // Scripts set RANK and WORLD_SIZE from the variables of mpirun or srun, and srun sets PMI_RANK.
  // Such copies lack the local size.
  [[nodiscard]] bool is_copy() const { return local_size != nullptr && !is_set(local_size); }
  [[nodiscard]] bool spans_machines() const {
    if (local_size != nullptr) {
      return is_set(local_size) && read_number(local_size) < read_number(size);
    }
    return is_set("SLURM_STEP_NUM_NODES") && read_number("SLURM_STEP_NUM_NODES") > 1;
  }
};

// Launchers nest, so the innermost comes first.
constexpr std::array<Launcher, 5> kLaunchers{{
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
     [](bool one_machine) {
       // Agents on different machines count their restarts apart.
       return join_values({"MASTER_PORT", "TORCHELASTIC_RUN_ID"}) +
              (one_machine ? join_values({"MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"}) : "");
     }},
    {"deepspeed", "RANK", "WORLD_SIZE", "LOCAL_SIZE", [](bool) { return std::string(); }},
    {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
     [](bool one_machine) {
       return join_values({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) +
              (one_machine ? join_values({"PMIX_SERVER_TMPDIR"}) : "");
     }},
    {"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS",
     [](bool one_machine) { return one_machine ? mpich_proxy() : std::string(); }},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", nullptr,
     [](bool) {
       return join_values({"SLURM_JOB_ID", "SLURM_STEP_ID"});
     }},
}};

std::span<const Launcher> outwards_from(const Launcher& inner) {
  return {&inner, kLaunchers.data() + kLaunchers.size()};
}

// The launcher from which a copy was made knows more.
const Launcher& origin_of(const Launcher& inner) {
  for (const Launcher& launcher : outwards_from(inner)) {
    if (launcher.present() && !launcher.is_copy() &&
        environment(launcher.size) == environment(inner.size)) {
      return launcher;
    }
  }
  return inner;
}

// A shell or a pod may export a rank and a size, which all tasks of mpirun or srun then inherit. To
// prefer that launcher would merge jobs that were meant apart, and the program would still read the
// wrong rank from its environment.
void refuse_inherited(const Launcher& inner) {
  if (!origin_of(inner).is_copy()) return;
  for (const Launcher& outer : outwards_from(inner)) {
    if (!outer.present() || read_number(outer.size) <= read_number(inner.size)) continue;
    fail(SW_ERROR_ARGUMENT, inner.rank, "=", environment(inner.rank), " and ", inner.size, "=",
         environment(inner.size), " are set, but ", outer.name, " started this process as rank ",
         environment(outer.rank), " of ", environment(outer.size), "; unset ", inner.rank, " and ",
         inner.size, " to run one job, or set ", inner.local_size,
         " too if smaller jobs are meant");
  }
}

// PMIx names no size, so other launchers that use it give themselves away only by a later rank.
void refuse_unknown_launcher() {
  if (!is_set("PMIX_RANK") || read_number("PMIX_RANK") == 0) return;
  fail(SW_ERROR_ARGUMENT, "PMIX_RANK is ", environment("PMIX_RANK"),
       ", but this process would run alone; set RANK, WORLD_SIZE and LOCAL_WORLD_SIZE for each "
       "process from its launcher's variables");
}

std::string derive_name(bool one_machine) {
  for (const Launcher& launcher : kLaunchers) {
    const std::string job = launcher.present() ? launcher.job(one_machine) : "";
    if (job.empty()) continue;
    const Launcher& origin = origin_of(launcher);
    return launcher.name + job + (one_machine && &origin != &launcher ? origin.job(true) : "");
  }
  return one_machine ? cat("children of process ", getppid()) : "unnamed";
}

std::string text_or(const char* text, const std::string& fallback, const char* name) {
  if (text == nullptr || *text == '\0') return fallback;
  std::string value(text);
  require(value.size() <= kMaxName, name, " is longer than the limit of ", kMaxName, " bytes");
  return value;
}

}  // namespace

JobOptions resolve_job(const sw_comm_config& config, const Settings& settings) {
  JobOptions job;
  job.address = text_or(config.address, settings.address, "address");
  job.token = text_or(config.token, settings.token, "token");
  job.name = text_or(config.job, "", "job");
  if (job.name.empty()) job.name = derive_name(job.address.empty());

  job.limits = {config.timeout == SW_AUTO ? settings.timeout : config.timeout, config.cancel,
                settings.silence};
  require(job.limits.timeout > 0 && job.limits.timeout <= kMaxTimeout, "timeout is ",
          config.timeout, ", but SW_AUTO or seconds above 0 and up to 1e9 are expected");

  require((config.rank == SW_AUTO) == (config.world_size == SW_AUTO),
          "give both rank and world_size, or SW_AUTO for both");
  const auto* launcher = std::find_if(kLaunchers.begin(), kLaunchers.end(),
                                      [](const Launcher& one) { return one.present(); });
  std::string source;
  if (config.rank != SW_AUTO) {
    job.rank = config.rank;
    job.size = config.world_size;
  } else if (launcher != kLaunchers.end()) {
    job.rank = read_number(launcher->rank);
    job.size = read_number(launcher->size);
    source = cat(" (from ", launcher->rank, " and ", launcher->size, ")");
    refuse_inherited(*launcher);
    const Launcher& origin = origin_of(*launcher);
    if (job.size == 1 && origin.is_copy()) refuse_unknown_launcher();
    require(!origin.spans_machines() || !job.address.empty() || config.allgather != nullptr,
            origin.name,
            " started this job on several machines; set SHARDWIRE_ADDR to host:port of rank 0, and "
            "SHARDWIRE_TOKEN to a secret that all ranks share");
  } else {
    refuse_unknown_launcher();
  }
  require(job.size >= 1 && job.size <= kMaxRanks, "world_size is ", job.size, source, ", but 1 to ",
          kMaxRanks, " is expected");
  require(job.rank >= 0 && job.rank < job.size, "rank ", job.rank, " is outside a world of ",
          job.size, source);
  return job;
}

}  // namespace sw
