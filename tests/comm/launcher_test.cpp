#include "comm/meeting/launcher.hpp"

#include <list>
#include <map>

#include "api/boundary.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

using Variables = std::map<std::string, std::string>;

JobOptions resolve_under(const Variables& variables) {
  std::list<ScopedVariable> scope;
  for (const auto& [name, value] : variables) scope.emplace_back(name, value.c_str());
  sw_comm_config config;
  ok(sw_comm_config_init(&config, sizeof config));
  return resolve_job(config, Settings::from_environment());
}

TEST(Launchers, AreReadFromTheInnermostOut) {
  Variables variables{{"SLURM_PROCID", "4"}, {"SLURM_JOB_ID", "17"}};
  EXPECT_EQ(resolve_under(variables).size, 1) << "a batch script is not a step";
  int size = 2;
  for (const auto& [rank_name, size_name] : {std::pair{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                             {"PMI_RANK", "PMI_SIZE"},
                                             {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                             {"RANK", "WORLD_SIZE"}}) {
    variables[rank_name] = std::to_string(++size - 1);
    variables[size_name] = std::to_string(size);
    const JobOptions job = resolve_under(variables);
    EXPECT_EQ(job.rank, size - 1);
    EXPECT_EQ(job.size, size);
  }
}

TEST(Launchers, NameEachJobStepAndRestartApart) {
  const Variables torchrun{{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "29500"}};
  const Variables mpirun{{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}};
  const Variables srun{{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "2"}};
  for (auto [variables, changed] : {std::pair{torchrun, "MASTER_PORT"},
                                    {torchrun, "TORCHELASTIC_RESTART_COUNT"},
                                    {mpirun, "PMIX_NAMESPACE"},
                                    {srun, "SLURM_STEP_ID"}}) {
    const std::string before = resolve_under(variables).name;
    variables[changed] = "1";
    EXPECT_NE(resolve_under(variables).name, before) << changed;
  }
}

TEST(Launchers, ThatCannotWorkAreRefusedWithTheVariablesName) {
  const auto status_under = [](const Variables& variables) {
    return api::guard([&] { resolve_under(variables); });
  };
  EXPECT_FAILS(status_under({{"RANK", "1x"}, {"WORLD_SIZE", "2"}}), SW_ERROR_ARGUMENT,
               "RANK is \"1x\"");
  EXPECT_FAILS(status_under({{"PMI_RANK", "2"}, {"PMI_SIZE", "2"}}), SW_ERROR_ARGUMENT,
               "from PMI_RANK and PMI_SIZE");
  EXPECT_FAILS(status_under({{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}}),
               SW_ERROR_ARGUMENT, "set SHARDWIRE_ADDR");
}

TEST(Launchers, AreSeenBehindVariablesThatWereCopiedFromThem) {
  const Variables srun{{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "4"}};
  for (Variables variables :
       {Variables{{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_PORT", "29500"}},
        Variables{{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}}}) {
    variables.insert(srun.begin(), srun.end());
    const std::string before = resolve_under(variables).name;
    variables["SLURM_STEP_ID"] = "1";
    EXPECT_NE(resolve_under(variables).name, before);
    variables["SLURM_STEP_NUM_NODES"] = "2";
    EXPECT_FAILS(api::guard([&] { resolve_under(variables); }), SW_ERROR_ARGUMENT,
                 "srun started this job on several machines");
    variables["LOCAL_WORLD_SIZE"] = variables["MPI_LOCALNRANKS"] = "4";
    EXPECT_EQ(resolve_under(variables).size, 4) << "each task runs a launcher of its own";
  }
}

TEST(Launchers, ThatAnInheritedRankWouldOverruleAreRefused) {
  const Variables mpirun{{"OMPI_COMM_WORLD_RANK", "3"},
                         {"OMPI_COMM_WORLD_SIZE", "4"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
  const Variables mpich{{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "4"}};
  const Variables srun{{"SLURM_PROCID", "3"}, {"SLURM_STEP_NUM_TASKS", "4"}};
  for (const Variables& launcher : {mpirun, mpich, srun}) {
    for (const char* size : {"1", "2"}) {
      Variables variables{{"RANK", "0"}, {"LOCAL_RANK", "0"}, {"WORLD_SIZE", size}};
      variables.insert(launcher.begin(), launcher.end());
      EXPECT_CONTAINS(error_of([&] { resolve_under(variables); }),
                      "started this process as rank 3 of 4; unset RANK and WORLD_SIZE");
      for (const char* local_size : {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"}) {
        const ScopedVariable own_launcher(local_size, size);
        EXPECT_EQ(cat(resolve_under(variables).size), size);
      }
    }
  }
  Variables copied{{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"SLURM_PROCID", "0"}};
  copied.insert(mpirun.begin(), mpirun.end());
  copied["SLURM_STEP_NUM_TASKS"] = "8";
  EXPECT_EQ(resolve_under(copied).size, 4) << "a task of srun runs mpirun";
}

TEST(Launchers, ThatOnlyPmixGivesAwayDoNotStartManyJobsOfOne) {
  for (Variables variables : {Variables{}, Variables{{"RANK", "0"}, {"WORLD_SIZE", "1"}}}) {
    variables["PMIX_RANK"] = "0";
    EXPECT_EQ(resolve_under(variables).size, 1);
    variables["PMIX_RANK"] = "2";
    EXPECT_CONTAINS(error_of([&] { resolve_under(variables); }), "PMIX_RANK is 2, but");
  }
}

TEST(Launchers, IncludeDeepSpeeds) {
  Variables variables{{"RANK", "3"}, {"WORLD_SIZE", "4"}, {"LOCAL_SIZE", "4"}};
  EXPECT_EQ(resolve_under(variables).rank, 3);
  variables["LOCAL_SIZE"] = "2";
  EXPECT_CONTAINS(error_of([&] { resolve_under(variables); }),
                  "deepspeed started this job on several machines");
}

}  // namespace
}  // namespace sw::test
