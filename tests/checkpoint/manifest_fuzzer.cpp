// Whatever a manifest holds, it is refused cleanly or means the same when written and read again.
#include <cstdint>
#include <cstdlib>

#include "base/error.hpp"
#include "checkpoint/manifest.hpp"

using sw::checkpoint::Manifest;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::string text(reinterpret_cast<const char*>(data), size);
  // No mutation would keep the checksum right, so it is made anew.
  const std::size_t seal = text.rfind("\"checksum\"");
  if (seal != std::string::npos) text = sw::checkpoint::seal(text.substr(0, seal));
  Manifest manifest;
  try {
    manifest = Manifest::decode(text, "manifest.json");
  } catch (const sw::Error& error) {
    if (error.status() != SW_ERROR_CHECKPOINT) std::abort();
    return 0;
  }
  const std::string encoded = manifest.encode();
  if (Manifest::decode(encoded, "manifest.json").encode() != encoded) std::abort();
  return 0;
}
