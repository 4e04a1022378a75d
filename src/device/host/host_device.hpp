#pragma once

#include "device/device.hpp"

namespace sw {

// The CPU as a device. Both tiers are RAM, and are counted apart.
std::shared_ptr<Device> open_host_device(const DeviceOptions& options);

}  // namespace sw
