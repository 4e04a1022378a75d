#include "checkpoint/rank_file.hpp"

#include <algorithm>
#include <memory>

#include "checkpoint/checksum.hpp"
#include "checkpoint/json.hpp"

namespace sw::checkpoint {
namespace {

// Page-aligned, which the kernel's copies and the vector loads of the checksum both prefer.
auto allocate_chunk(std::size_t bytes) {
  constexpr std::align_val_t kAlignment{4096};
  const auto free = [](std::byte* data) { ::operator delete(data, kAlignment); };
  return std::unique_ptr<std::byte, decltype(free)>(
      static_cast<std::byte*>(::operator new(bytes, kAlignment)), free);
}

// Passes each chunk to visit(data, bytes), and returns their checksums.
template <class Visit>
std::string for_chunks(const Source& source, const Visit& visit) {
  const std::size_t total = source.type.bytes();
  const std::size_t width = source.type.element.bytes;
  const auto chunk = allocate_chunk(std::min(kChunkBytes, total));
  std::string checksums;
  for (std::size_t offset = 0; offset < total; offset += kChunkBytes) {
    const std::size_t bytes = std::min(kChunkBytes, total - offset);
    source.read(offset / width, bytes / width, chunk.get());
    checksums += checksum(chunk.get(), bytes);
    visit(chunk.get(), bytes);
  }
  return checksums;
}

// A reader holds a table in memory. This is enough for a file of 1 TiB.
constexpr std::size_t kMaxTableBytes = std::size_t{64} << 20;

std::size_t checksum_digits(const ArrayType& type, std::size_t chunk_bytes) {
  return ceil_div(type.bytes(), chunk_bytes) * kChecksumDigits;
}

FileRecord fill(File& file, const std::string& name, std::span<const Source> sources) {
  Header header;
  std::size_t table_bytes = 0;
  for (const Source& source : sources) {
    header.entries.push_back({source.key, source.type});
    table_bytes += checksum_digits(source.type, kChunkBytes);
  }
  require(table_bytes <= kMaxTableBytes, "a rank's file would have ",
          format_bytes(header.data_bytes()), ", above the limit of 1 TiB; save with more ranks");
  header.entries.push_back({kTableKey, {element_type(DType::uint8), {table_bytes}}});
  std::vector<std::size_t> order = header.place();
  order.pop_back();  // The table: no type is narrower, so it stays last.

  std::size_t size = 0;
  const auto append = [&](const void* data, std::size_t bytes) {
    file.write(size, data, bytes);
    size += bytes;
  };
  const std::string encoded = header.encode();
  append(encoded.data(), encoded.size());
  std::string table;
  for (const std::size_t index : order) table += for_chunks(sources[index], append);
  append(table.data(), table.size());
  file.sync();
  return {name, size, checksum(encoded), checksum(table)};
}

}  // namespace

std::string fingerprint(const Source& source) {
  return checksum(for_chunks(source, [](const void*, std::size_t) {}));
}

FileRecord write_rank_file(const std::string& folder, const std::string& name,
                           std::span<const Source> sources) {
  File file = File::create(join(folder, name));
  try {
    return fill(file, name, sources);
  } catch (...) {
    try_remove(file.path());
    throw;
  }
}

RankFile::RankFile(const std::string& folder, const FileRecord& record, std::size_t chunk_bytes)
    : path_(join(folder, record.name)), file_(File::open(path_)), chunk_bytes_(chunk_bytes) {
  const std::string source = cat("\"", path_, "\"");
  const std::size_t size = file_.size();
  if (size != record.bytes) {
    refuse(source, size < record.bytes ? " is truncated" : " is damaged", ": it has ", size,
           " bytes, but ", record.bytes, " were saved");
  }
  const std::string encoded = Header::read(file_);
  if (checksum(encoded) != record.header_checksum) {
    refuse(source, " is damaged: its header fails its checksum");
  }
  data_offset_ = encoded.size();
  header_ = Header::decode(encoded, size, source);
  for (const Entry& entry : header_.entries) indices_.emplace(entry.key, indices_.size());
  if (record.table_checksum) {
    read_table(*record.table_checksum);
    return;
  }
  for (const Entry& entry : header_.entries) {
    if (header_.metadata[entry.key].size() != checksum_digits(entry.type, chunk_bytes)) {
      refuse(source, " lacks the checksums of ", quote(entry.key));
    }
  }
}

// Deals the checksums out to the metadata, where version 1 has them, and hides the table's entry.
void RankFile::read_table(const std::string& saved_checksum) {
  std::size_t bytes = 0;
  for (const Entry& entry : header_.entries) {
    if (entry.key != kTableKey) bytes += checksum_digits(entry.type, chunk_bytes_);
  }
  const Entry& place = expect(kTableKey, {element_type(DType::uint8), {bytes}});
  if (bytes > kMaxTableBytes) {
    refuse("\"", path_, "\" has a table of checksums above the limit of 64 MiB");
  }
  const std::string table = file_.read(data_offset_ + place.offset, bytes);
  if (checksum(table) != saved_checksum) {
    refuse("\"", path_, "\" is damaged: its table of checksums fails its checksum");
  }
  std::size_t at = 0;
  for (const Entry& entry : header_.entries) {
    if (&entry == &place) continue;
    const std::size_t digits = checksum_digits(entry.type, chunk_bytes_);
    header_.metadata[entry.key] = table.substr(at, digits);
    at += digits;
  }
  indices_.erase(kTableKey);
}

const Entry* RankFile::find(const std::string& key) const {
  const auto found = indices_.find(key);
  return found == indices_.end() ? nullptr : &header_.entries[found->second];
}

const Entry& RankFile::expect(const std::string& key, const ArrayType& type) const {
  const Entry* entry = find(key);
  if (entry == nullptr) refuse("\"", path_, "\" lacks ", quote(key));
  if (entry->type != type) {
    refuse("\"", path_, "\" holds ", quote(key), " as ", entry->type.describe(),
           ", but the manifest calls for ", type.describe());
  }
  return *entry;
}

bool RankFile::is_cached(const Entry& entry, std::size_t element) const {
  return file_.is_cached(data_offset_ + entry.offset + element * entry.type.element.bytes);
}

void RankFile::read(const Entry& entry, std::size_t begin, std::size_t count, const Sink& sink,
                    std::span<std::byte> block) const {
  const File reopened = file_.descriptor() < 0 ? File::open(path_) : File();
  const File& file = file_.descriptor() < 0 ? reopened : file_;
  const std::string& checksums = header_.metadata.at(entry.key);
  const std::size_t width = entry.type.element.bytes;
  const std::size_t per_chunk = chunk_bytes_ / width;
  const std::size_t stop = std::min(round_up(begin + count, per_chunk), entry.type.count());
  const std::size_t per_block = std::max<std::size_t>(block.size() / chunk_bytes_, 1) * per_chunk;
  const bool fits = block.size() >= chunk_bytes_;
  const auto own = allocate_chunk(fits ? 0 : std::min(per_chunk, stop) * width);
  std::byte* const memory = fits ? block.data() : own.get();
  const std::size_t start = begin - begin % per_chunk;
  for (std::size_t at = begin; at < begin + count;) {
    const std::size_t index = at / per_chunk;
    const std::size_t first = index * per_chunk;
    const std::size_t last = std::min(first + per_chunk, stop);
    const std::size_t offset = data_offset_ + entry.offset + first * width;
    const std::size_t bytes = (last - first) * width;
    std::byte* const chunk = memory + (first - start) % per_block * width;
    if (chunk == memory) file.read(offset, memory, std::min(per_block, stop - first) * width);
    if (checksums.compare(index * kChecksumDigits, kChecksumDigits, checksum(chunk, bytes)) != 0) {
      refuse("\"", path_, "\" is damaged: ", quote(entry.key), " fails its checksum in bytes ",
             offset, " to ", offset + bytes, " of the file");
    }
    const std::size_t end = std::min(last, begin + count);
    sink(at, end - at, chunk + (at - first) * width);
    at = end;
  }
}

}  // namespace sw::checkpoint
