// Anonymous host memory: plain for the host device's own tier, placed and pinned for staging.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/memory.hpp"

namespace sw {

// How a back end pins a mapping.
struct Pinner {
  // Returns why the pages can't be pinned, or nothing once they are.
  std::function<std::string(void* data, std::size_t bytes)> pin;
  // Runs before pinned pages are unmapped, perhaps after the device has gone. Never throws.
  std::function<void(void* data, std::size_t bytes)> unpin;
};

std::size_t page_bytes();

// Pageable memory, with huge pages when it is large, counted in the ledger's device tier.
Buffer allocate_pageable(std::size_t bytes, const std::shared_ptr<Ledger>& ledger);

// Memory for the ledger's host tier: `bytes` rounded up to a page and no further, on the NUMA node
// nearest `pci_bus_id` ("0000:3b:00.0"; if empty, near the calling thread). If pinning is denied,
// the memory stays pageable, and the ledger and the log say so.
Buffer allocate_pinned(std::size_t bytes, const std::shared_ptr<Ledger>& ledger,
                       const std::string& pci_bus_id, const Pinner& pinner);

}  // namespace sw
