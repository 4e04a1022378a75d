// The real kernels, compiled for the CPU. Their threads never wait for each other, so a launch can
// run them one after the other.
#include <cuda_runtime.h>

#include <cstring>
#include <tuple>

#include "simulator/simulator.hpp"

namespace {

// The simulator runs one kernel at a time.
uint3 threadIdx;
uint3 blockIdx;
dim3 gridDim;

template <class Word>
Word __ldcs(const Word* address) {
  sw::sim::touch(address, sizeof(Word), false);
  Word word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

template <class Word>
void __stcs(Word* address, Word word) {
  sw::sim::touch(address, sizeof(Word), true);
  std::memcpy(address, &word, sizeof word);
}

template <class Word>
Word __ldcg(const Word* address) {
  return __ldcs(address);
}

template <class Word>
void __stcg(Word* address, Word word) {
  __stcs(address, word);
}

void __threadfence() {}

unsigned atomicInc(unsigned* address, unsigned most) {
  const unsigned old = __ldcs(address);
  __stcs(address, old >= most ? 0 : old + 1);
  return old;
}

template <class... Parameters, class... Arguments>
cudaError_t launch_simulated(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                             const Arguments&... arguments) {
  const auto grid = [kernel, blocks = config->gridDim, threads = config->blockDim.x,
                     copies = std::tuple<std::decay_t<Parameters>...>(arguments...)] {
    gridDim = blocks;
    for (unsigned left = blocks.x; left > 0; --left) {
      blockIdx.x = left - 1;  // Backwards, since a GPU promises no order.
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) std::apply(kernel, copies);
    }
  };
  return sw::sim::launch(*config, reinterpret_cast<const void*>(kernel), (sizeof(Parameters) + ...),
                         grid);
}

}  // namespace

#undef __launch_bounds__
#define __launch_bounds__(threads)
// On a GPU all threads read the one copy of such a parameter.
#undef __grid_constant__
#define __grid_constant__ &
#define cudaLaunchKernelEx launch_simulated

#include "kernels/cuda/kernels.cu"
