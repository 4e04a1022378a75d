#include <stdexcept>

#include "perf/collectives/backend.hpp"

namespace sw::perf {

constexpr const char* kNoCuda = "this program was built without CUDA";

DeviceName cuda_device_name(sw_comm* /*comm*/) { throw std::runtime_error(kNoCuda); }

Memory cuda_memory(sw_comm* /*comm*/, std::int64_t /*bytes*/) { throw std::runtime_error(kNoCuda); }

std::unique_ptr<Backend> make_plain_nccl(sw_comm* /*comm*/) { throw std::runtime_error(kNoCuda); }

}  // namespace sw::perf
