#pragma once

#include "device/device.hpp"

namespace sw {

// The CPU as a device. Both tiers are RAM, and are counted apart.
std::shared_ptr<Device> open_host_device(const DeviceOptions& options);

// Whether the device's tier is the same RAM as the host's.
inline bool tiers_share_memory(const Device& device) { return device.kind() == DeviceKind::host; }

}  // namespace sw
