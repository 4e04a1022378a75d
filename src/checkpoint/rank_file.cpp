#include "checkpoint/rank_file.hpp"

#include <algorithm>
#include <array>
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
  const auto chunk = allocate_chunk(source.read ? std::min(kChunkBytes, total) : 0);
  std::string checksums;
  for (std::size_t offset = 0; offset < total; offset += kChunkBytes) {
    const std::size_t bytes = std::min(kChunkBytes, total - offset);
    if (source.read) source.read(offset / width, bytes / width, chunk.get());
    const std::byte* values = source.read ? chunk.get() : source.copy + offset;
    checksums += checksum(values, bytes);
    visit(values, bytes);
  }
  return checksums;
}

// A reader holds a table in memory. This is enough for a file of 1 TiB.
constexpr std::size_t kMaxTableBytes = std::size_t{64} << 20;

std::size_t checksum_digits(const ArrayType& type, std::size_t chunk_bytes) {
  return ceil_div(type.bytes(), chunk_bytes) * kChecksumDigits;
}

bool is_on_disk(const Source& source) { return source.home == Source::Home::disk; }

}  // namespace

std::string fingerprint(const Source& source) {
  return checksum(for_chunks(source, [](const void*, std::size_t) {}));
}

RankFileWriter::RankFileWriter(std::string folder, std::string name,
                               std::span<const Source> sources)
    : folder_(std::move(folder)), sources_(sources) {
  record_.name = std::move(name);
}

RankFileWriter::~RankFileWriter() {
  if (!file_.path().empty() && !record_.table_checksum) try_remove(file_.path());
}

void RankFileWriter::begin() {
  static constexpr std::array<std::byte, sizeof(std::uint64_t)> kZeros{};
  std::vector<const Source*> all;
  std::size_t leading = 0;
  for (const Source& source : sources_) {
    all.push_back(&source);
    if (is_on_disk(source)) leading += source.type.bytes();
  }
  if (const std::size_t gap = round_up(leading, kZeros.size()) - leading; gap > 0) {
    padding_ = {
        "padding", {element_type(DType::uint8), {gap}}, {}, Source::Home::disk, kZeros.data()};
    all.push_back(&padding_);
  }
  Header header;
  std::size_t table_bytes = 0;
  for (const Source* source : all) {
    header.entries.push_back({source->key, source->type});
    table_bytes += checksum_digits(source->type, kChunkBytes);
  }
  require(table_bytes <= kMaxTableBytes, "a rank's file would have ",
          format_bytes(header.data_bytes()), ", above the limit of 1 TiB; save with more ranks");
  header.entries.push_back({kTableKey, {element_type(DType::uint8), {table_bytes}}});
  const auto leads = [&](std::size_t index) {
    return index < all.size() && is_on_disk(*all[index]);
  };
  // No type is narrower than the table's, so it stays last.
  for (const std::size_t index : header.place(leads)) {
    if (index < all.size()) order_.push_back(all[index]);
  }
  const std::string encoded = header.encode();
  record_.header_checksum = checksum(encoded);

  make_folder(folder_);  // On every rank: a network file system may remember that it was absent.
  file_ = File::create(join(folder_, record_.name));
  append(encoded.data(), encoded.size());
}

void RankFileWriter::append(const void* data, std::size_t bytes) {
  file_.write(record_.bytes, data, bytes);
  record_.bytes += bytes;
}

void RankFileWriter::write_next(const std::atomic<bool>& abandoned) {
  table_ += for_chunks(*order_[written_], [&](const void* data, std::size_t bytes) {
    require_state(!abandoned, "the save was given up");
    append(data, bytes);
  });
  ++written_;
}

void RankFileWriter::write_sources_on_disk() {
  if (std::ranges::none_of(sources_, is_on_disk)) return;
  begin();
  const std::atomic<bool> never{false};
  while (written_ < order_.size() && is_on_disk(*order_[written_])) write_next(never);
}

FileRecord RankFileWriter::finish(const std::atomic<bool>& abandoned) {
  if (record_.bytes == 0) begin();
  while (written_ < order_.size()) write_next(abandoned);
  append(table_.data(), table_.size());
  file_.sync();
  file_.close();
  record_.table_checksum = checksum(table_);
  return record_;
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
