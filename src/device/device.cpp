#include "device/device.hpp"

#include "base/config.hpp"
#include "base/error.hpp"
#include "device/host/host_device.hpp"

#ifdef SHARDWIRE_WITH_CUDA
#include "device/cuda/cuda_device.hpp"
#endif

namespace sw {

std::shared_ptr<Device> open_device(const DeviceOptions& options) {
  if (options.kind == DeviceKind::host) return open_host_device(options);
  require(options.kind == DeviceKind::cuda, "device is ", static_cast<int>(options.kind),
          ", which is neither SW_DEVICE_HOST nor SW_DEVICE_CUDA");
#ifdef SHARDWIRE_WITH_CUDA
  return open_cuda_device(options);
#else
  fail(SW_ERROR_UNAVAILABLE, "this library was built without CUDA: " SHARDWIRE_CUDA_DETAIL);
#endif
}

}  // namespace sw
