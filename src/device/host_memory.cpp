#include "device/host_memory.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cstdlib>
#include <map>
#include <mutex>

#include "base/log.hpp"
#include "base/thread.hpp"
#include "device/limits.hpp"
#include "device/topology.hpp"

namespace sw {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

[[noreturn]] void fail_to_allocate(std::size_t bytes) {
  fail(SW_ERROR_MEMORY, "the system refused ", format_bytes(bytes), " of host memory, with ",
       format_bytes(free_memory_bytes()), " free");
}

// Whole pages. A large mapping starts at a huge page, so that all but its tail can use them.
std::shared_ptr<std::byte> map_pages(std::size_t length) {
  const std::size_t slack = length >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail_to_allocate(length);
  auto* data = static_cast<std::byte*>(mapped);
  if (slack != 0) {
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    const std::size_t head = round_up(address, kHugePage) - address;
    if (head != 0) munmap(data, head);
    data += head;
    munmap(data + length, slack - head);
    madvise(data, length, MADV_HUGEPAGE);
  }
  return {data, [length](std::byte* pages) { munmap(pages, length); }};
}

// Reading the PCI tree takes long, and its answer never changes.
std::optional<NumaNode> remembered_node_near(const std::string& pci_bus_id) {
  static std::mutex mutex;
  static std::map<std::string, std::optional<NumaNode>> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(pci_bus_id)) known.emplace(pci_bus_id, node_near(pci_bus_id));
  return known.at(pci_bus_id);
}

void place(std::byte* data, std::size_t length, const NumaNode& node) {
  constexpr std::size_t kMaxNodes = 1024;
  std::bitset<kMaxNodes> mask;
  mask.set(static_cast<std::size_t>(node.index));
  // Preferred and not bound: when the node is full, far memory is better than none.
  if (syscall(SYS_mbind, data, length, MPOL_PREFERRED, &mask, kMaxNodes + 1, 0) == 0) return;
  // Containers deny mbind. A page then lands on the node of the thread that first writes it.
  start_thread("sw-first-touch", [&] {
    bind_this_thread(node.cpus);
    for (std::size_t at = 0; at < length; at += page_bytes()) data[at] = std::byte{0};
  }).join();
}

}  // namespace

std::size_t page_bytes() { return static_cast<std::size_t>(getpagesize()); }

Buffer allocate_pageable(std::size_t bytes, const std::shared_ptr<Ledger>& ledger) {
  if (bytes == 0) return {};
  std::shared_ptr<void> memory;
  if (bytes >= kHugePage) {
    memory = map_pages(round_up(bytes, page_bytes()));
  } else {
    void* data = nullptr;
    if (posix_memalign(&data, kBufferAlignment, bytes) != 0) fail_to_allocate(bytes);
    memory = {data, std::free};
  }
  Buffer buffer(memory.get(), bytes,
                [memory, ledger, bytes] { (*ledger)[Tier::device].subtract(bytes); });
  (*ledger)[Tier::device].add(bytes);
  return buffer;
}

Buffer allocate_pinned(std::size_t bytes, const std::shared_ptr<Ledger>& ledger,
                       const std::string& pci_bus_id, const Pinner& pinner) {
  if (bytes == 0) return {};
  const std::size_t length = round_up(bytes, page_bytes());
  // Pinning makes every page real, and the kernel answers a shortage by killing a process.
  if (length >= kHugePage) {
    const std::size_t available = free_memory_bytes();
    if (length > available) {
      fail(SW_ERROR_MEMORY, format_bytes(length), " of pinned memory is needed but ",
           format_bytes(available), " is available");
    }
  }
  const std::shared_ptr<std::byte> pages = map_pages(length);
  // A fork would otherwise copy pinned pages at once, for each data-loader worker.
  madvise(pages.get(), length, MADV_DONTFORK);
  if (!pci_bus_id.empty()) {
    if (const auto node = remembered_node_near(pci_bus_id)) place(pages.get(), length, *node);
  }

  const std::string refusal = pinner.pin(pages.get(), length);
  const bool pinned = refusal.empty();
  Gauge* gauge = pinned ? &ledger->pinned() : &ledger->pageable();
  Buffer buffer(pages.get(), bytes,
                [pages, ledger, gauge, bytes, length, unpin = pinned ? pinner.unpin : nullptr] {
                  if (unpin) unpin(pages.get(), length);
                  gauge->subtract(length);
                  (*ledger)[Tier::host].subtract(bytes);
                });
  gauge->add(length);
  (*ledger)[Tier::host].add(bytes);
  if (!pinned) {
    log_warn("could not pin ", format_bytes(length), " (", refusal, "); using pageable memory");
  }
  return buffer;
}

}  // namespace sw
