#include "shard/callers_memory.hpp"

namespace sw {

Buffer acquire_from(const sw_gather_memory& memory, const ShardStore& store, Id part,
                    std::size_t bytes) {
  constexpr std::size_t kAlignment = 16;
  const auto number = static_cast<std::int32_t>(part);
  void* data = memory.acquire(memory.user, number, static_cast<std::int64_t>(bytes));
  const std::string& name = store.model().units()[store.model().parts()[part].unit].name;
  if (data == nullptr) {
    fail(SW_ERROR_CALLBACK, "the acquire callback gave no memory for ", format_bytes(bytes),
         " of unit \"", name, "\"");
  }
  Buffer buffer(data, bytes, [memory, number, data] { memory.release(memory.user, number, data); });
  if (reinterpret_cast<std::uintptr_t>(data) % kAlignment != 0) {
    fail(SW_ERROR_CALLBACK, "the acquire callback's memory for unit \"", name,
         "\" is not aligned to ", kAlignment, " bytes");
  }
  try {
    store.comm().device().require_reachable(data, "the acquire callback's memory");
  } catch (const Error& error) {
    fail(SW_ERROR_CALLBACK, error.what());  // Not a mere refusal: the call is half made.
  }
  return buffer;
}

}  // namespace sw
