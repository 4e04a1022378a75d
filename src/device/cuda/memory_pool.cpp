#include "device/cuda/memory_pool.hpp"

#include <algorithm>
#include <bit>

#include "device/cuda/reclaimer.hpp"

namespace sw::cuda {

Buffer MemoryPool::allocate_whole(std::size_t bytes) {
  reclaimer::collect();
  const Gpu::Scope scope(*gpu_);
  void* data = nullptr;
  cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation && !gpu_->abandoned() && reclaimer::collect_now()) {
    status = cudaMalloc(&data, bytes);
  }
  if (status == cudaErrorMemoryAllocation) fail_to_allocate(bytes);
  gpu_->check(status, "cudaMalloc");
  return reclaimer::guard({data, bytes, [gpu = gpu_, data] {
                             const Gpu::Scope freeing(*gpu);
                             cudaFree(data);
                           }});
}

Buffer MemoryPool::allocate(std::size_t bytes) {
  if (bytes > kLargestBlock) return allocate_whole(bytes);
  const std::size_t block_bytes = std::bit_ceil(std::max(bytes, kBufferAlignment));
  const std::lock_guard lock(mutex_);
  Slabs& slabs = slabs_[block_bytes];
  if (slabs.empty() || slabs.front().free_blocks.empty()) {
    Slab fresh{allocate_whole(kSlabBytes), {}};
    for (std::size_t end = kSlabBytes; end > 0; end -= block_bytes) {
      fresh.free_blocks.push_back(fresh.memory.data() + end - block_bytes);
    }
    slabs.push_front(std::move(fresh));
  }
  const auto slab = slabs.begin();
  std::byte* block = slab->free_blocks.back();
  slab->free_blocks.pop_back();
  if (slab->free_blocks.empty()) slabs.splice(slabs.end(), slabs, slab);
  return {block, bytes, [pool = shared_from_this(), block_bytes, slab, block] {
            pool->give_back(block_bytes, slab, block);
          }};
}

void MemoryPool::give_back(std::size_t block_bytes, Slabs::iterator slab, std::byte* block) {
  const std::lock_guard lock(mutex_);
  Slabs& slabs = slabs_[block_bytes];
  slab->free_blocks.push_back(block);
  slabs.splice(slabs.begin(), slabs, slab);
  // An empty slab stays only while no other has room, lest one buffer make and free it in turn.
  const auto next = std::next(slab);
  if (slab->free_blocks.size() == kSlabBytes / block_bytes && next != slabs.end() &&
      !next->free_blocks.empty()) {
    slabs.erase(slab);
  }
}

std::size_t MemoryPool::available_bytes() {
  reclaimer::collect();
  const Gpu::Scope scope(*gpu_);
  std::size_t free = 0;
  std::size_t total = 0;
  gpu_->check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return free;
}

void MemoryPool::fail_to_allocate(std::size_t bytes) {
  fail(SW_ERROR_MEMORY, "GPU ", gpu_->index(), " is out of memory: ", format_bytes(bytes),
       " are needed but ", format_bytes(available_bytes()),
       " are free; raise the stage or offload_ratio, or add ranks");
}

Buffer counted(Buffer memory, std::shared_ptr<Ledger> ledger) {
  const auto owner = std::make_shared<Buffer>(std::move(memory));
  (*ledger)[Tier::device].add(owner->size());
  return {owner->data(), owner->size(), [owner, ledger = std::move(ledger)] {
            (*ledger)[Tier::device].subtract(owner->size());
            // An owner frees its last buffer after its collectives have ended, but others before.
            reclaimer::collect();
          }};
}

}  // namespace sw::cuda
