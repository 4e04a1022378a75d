#include "perf/collectives/sweep.hpp"

int main(int argc, char** argv) {
  return sw::perf::run_sweep(sw::perf::Collective::SHARDWIRE_PERF_COLLECTIVE, argc, argv);
}
