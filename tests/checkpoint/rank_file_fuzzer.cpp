// Whatever a rank file holds, even under a manifest that vouches for it, it is refused cleanly or
// yields exactly the elements that were asked for.
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#include "checkpoint/checksum.hpp"
#include "checkpoint/rank_file.hpp"

using namespace sw::checkpoint;

namespace {

constexpr std::size_t kFixtureChunkBytes = 64;

void read_from(const RankFile& file, const Entry& entry, std::size_t begin) {
  std::size_t next = begin;
  file.read(entry, begin, entry.type.count() - begin,
            [&](std::size_t at, std::size_t count, const void* values) {
              if (at != next || count == 0) std::abort();
              checksum(values, count * entry.type.element.bytes);  // For the sanitizer to see.
              next += count;
            });
  if (next != entry.type.count()) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  File memory(memfd_create("rank", 0), "memory");
  memory.write(0, data, size);
  try {
    const std::string header = Header::read(memory);
    std::vector<Entry> entries = Header::decode(header, size, "memory").entries;
    // A file with no table is taken for one of version 1.
    FileRecord record{sw::cat(memory.descriptor()), size, checksum(header)};
    std::erase_if(entries, [&](const Entry& entry) {
      if (entry.key != kTableKey) return false;
      record.table_checksum = checksum(data + header.size() + entry.offset, entry.type.bytes());
      return true;
    });
    const RankFile file("/proc/self/fd", record, kFixtureChunkBytes);
    for (const Entry& entry : entries) {
      read_from(file, file.expect(entry.key, entry.type), entry.type.count() / 2);
    }
  } catch (const sw::Error& error) {
    if (error.status() != SW_ERROR_CHECKPOINT) std::abort();
  }
  return 0;
}
