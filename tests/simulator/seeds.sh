#!/usr/bin/env bash
# Runs the suite on the simulator with the seeds 1 to SHARDWIRE_SIM_SEEDS.
set -uo pipefail
for ((seed = 1; seed <= ${SHARDWIRE_SIM_SEEDS:-2}; ++seed)); do
  echo "SHARDWIRE_SIM_SEED=$seed"
  SHARDWIRE_SIM_SEED=$seed "$1" --gtest_brief=1 --gtest_filter='-Large*:*/Large*:Simulator.*' || exit
done
