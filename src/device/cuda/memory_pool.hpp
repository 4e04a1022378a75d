#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/cuda/gpu.hpp"
#include "device/memory.hpp"

namespace sw::cuda {

// Device memory. Small buffers are blocks of shared slabs, so making and dropping them rarely calls
// CUDA. A large one is an allocation of its own, which goes back to the driver, where the caller's
// framework can have it. Any thread; buffers keep the pool alive.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  static constexpr std::size_t kLargestBlock = std::size_t{1} << 20;
  static constexpr std::size_t kSlabBytes = std::size_t{2} << 20;

  explicit MemoryPool(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {}

  // `bytes` is not zero.
  Buffer allocate(std::size_t bytes);
  // As allocate, but never part of a slab, so all of it goes back to the driver.
  Buffer allocate_whole(std::size_t bytes);
  std::size_t available_bytes();

  // The error for an allocation that CUDA refused.
  [[noreturn]] void fail_to_allocate(std::size_t bytes);

 private:
  struct Slab {
    Buffer memory;
    std::vector<std::byte*> free_blocks;
  };
  using Slabs = std::list<Slab>;  // Of one block size. Those with a free block come first.

  void give_back(std::size_t block_bytes, Slabs::iterator slab, std::byte* block);

  std::shared_ptr<Gpu> gpu_;
  std::mutex mutex_;
  std::map<std::size_t, Slabs> slabs_;
};

// `memory`, counted in the ledger's device tier for as long as its owner holds it.
Buffer counted(Buffer memory, std::shared_ptr<Ledger> ledger);

}  // namespace sw::cuda
