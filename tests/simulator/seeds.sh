#!/usr/bin/env bash
# Runs the suite on the simulator with the seeds 1 to SHARDWIRE_SIM_SEEDS.
set -uo pipefail
# Messages that only wait for a timeout do so alike under every seed.
skipped='Large*:*/Large*:Simulator.*:Peer.ThatNeverCalls*:CudaFaults.AMessageThat*:CudaMachines.*'
# The rules' refusals queue no work, and their training has the same streams at any number of ranks.
skipped+=':RuleRefusals.*:Ranks/Rules.*/2:Ranks/Rules.*/3'
# Other numbers of ranks than 1, 2 and 4 add no stream either.
skipped+=':*/3:*/7:*/3x2'
for ((seed = 1; seed <= ${SHARDWIRE_SIM_SEEDS:-1}; ++seed)); do
  echo "SHARDWIRE_SIM_SEED=$seed"
  SHARDWIRE_SIM_SEED=$seed "$1" --gtest_brief=1 --gtest_filter="-$skipped" || exit
done
