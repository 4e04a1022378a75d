#include "checkpoint/reader.hpp"

#include <algorithm>

#include "checkpoint/checksum.hpp"

namespace sw::checkpoint {
namespace {

std::string read_bytes(const RankFile& file, const std::string& key,
                       const std::function<void()>& poll) {
  const Entry* found = file.find(key);
  const std::size_t bytes = found != nullptr ? found->type.count() : 0;
  const Entry& entry = file.expect(key, {element_type(DType::uint8), {bytes}});
  std::string data;
  data.reserve(bytes);
  file.read(entry, 0, bytes, [&](std::size_t, std::size_t count, const void* values) {
    data.append(static_cast<const char*>(values), count);
    poll();
  });
  return data;
}

}  // namespace

void Excerpt::read(const Sink& sink) const {
  file->read(*entry, begin, count, [&](std::size_t at, std::size_t length, const void* values) {
    sink(origin + at, length, values);
  });
}

Reader::Reader(const std::string& folder, const std::optional<SliceRecord>& slice,
               std::string_view manifest_name)
    : folder_(folder) {
  const std::string text = read_manifest_text(folder, manifest_name);
  manifest_ = Manifest::decode(text, join(folder, manifest_name));
  if (!same_slice(manifest_.slice, slice)) {
    if (!slice) refuse_slices(folder, describe_slice(manifest_.slice));
    refuse("\"", folder, "\" holds ", describe_slice(manifest_.slice), ", but this is ",
           slice->describe(), "; give the slices' folders the names that they were saved with");
  }
  identity_ = checksum(text);
  files_.resize(manifest_.files.size());
}

const RankFile& Reader::file(std::size_t rank) {
  std::unique_ptr<RankFile>& file = files_.at(rank);
  if (!file) {
    file = std::make_unique<RankFile>(folder_, manifest_.files[rank], manifest_.chunk_bytes);
    // A checkpoint may have more files than a process may have open.
    constexpr std::size_t kMaxOpenFiles = 64;
    if (++files_opened_ > kMaxOpenFiles) file->close();
  }
  return *file;
}

const RankFile& Reader::holder(const std::string& key, std::size_t rank) {
  return file(rank < files_.size() && file(rank).find(key) != nullptr ? rank : 0);
}

std::vector<Excerpt> Reader::excerpts(const StoredArray& array, Range elements) {
  std::vector<Excerpt> excerpts;
  for (const RangeRecord& range : array.ranges) {
    const std::size_t first = std::max(elements.begin, range.begin);
    const std::size_t last = std::min(elements.end, range.begin + range.count);
    if (first >= last) continue;
    const RankFile& source = file(range.rank);
    const Entry& entry = source.expect(array.key, {array.element, {range.count}});
    excerpts.push_back({&source, &entry, first - range.begin, last - first, range.begin});
  }
  return excerpts;
}

Excerpt Reader::excerpt(const BufferRecord& buffer, std::size_t rank) {
  const std::string key = buffer_key(buffer.name);
  const RankFile& source = holder(key, rank);
  return {&source, &source.expect(key, buffer.type), 0, buffer.type.count()};
}

std::string Reader::read_extra(std::size_t rank) {
  return read_bytes(holder(kExtraKey, rank), kExtraKey, [] {});
}

std::string Reader::read_data(const TensorRecord& tensor, const std::function<void()>& poll) {
  return tensor.data_rank ? read_bytes(file(*tensor.data_rank), data_key(tensor.name), poll) : "";
}

}  // namespace sw::checkpoint
