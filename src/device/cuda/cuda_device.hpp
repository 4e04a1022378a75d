// The way into the CUDA device, with no CUDA header. Defined with SHARDWIRE_WITH_CUDA.
#pragma once

#include <memory>
#include <string>

#include "device/device.hpp"

namespace sw {

std::shared_ptr<Device> open_cuda_device(const DeviceOptions& options);

// What is missing, or nothing if there is a GPU.
std::string cuda_unavailable_reason();

namespace cuda {

class Gpu;
class MemoryPool;

// What the NCCL transport shares with the device. `device` must be a CUDA device.
const std::shared_ptr<Gpu>& gpu_of(Device& device);
MemoryPool& pool_of(Device& device);

}  // namespace cuda
}  // namespace sw
