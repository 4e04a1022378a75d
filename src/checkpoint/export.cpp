#include "checkpoint/export.hpp"

#include "checkpoint/checksum.hpp"
#include "checkpoint/converter.hpp"
#include "checkpoint/reader.hpp"

namespace sw::checkpoint {
namespace {

void check_target(const Reader& reader, const std::string& path) {
  const PathKind kind = kind_of(path);
  require(!path.ends_with('/') && (kind == PathKind::absent || kind == PathKind::file),
          "can't export to \"", path, "\": it is not the name of a regular file");
  bool inside = is_same_file(path, join(reader.folder(), kManifestName));
  for (const FileRecord& file : reader.manifest().files) {
    inside = inside || is_same_file(path, join(reader.folder(), file.name));
  }
  require(!inside, "can't export to \"", path, "\": it is part of the checkpoint");
}

// The file's entries, and where the values of each come from.
struct Plan {
  Header header{{}, {{"format", "pt"}}};  // Transformers wants this metadata.
  std::vector<std::vector<Excerpt>> excerpts;
};

Plan plan_export(Reader& reader, std::optional<DType> dtype) {
  const auto exported = [&](ArrayType type) {
    if (dtype && type.element.is_float()) type.element = element_type(*dtype);
    return type;
  };
  Plan plan;
  const auto add = [&](const std::string& name, const ArrayType& type,
                       std::vector<Excerpt> excerpts) {
    plan.header.entries.push_back({name, type});
    plan.excerpts.push_back(std::move(excerpts));
  };
  for (const TensorRecord& tensor : reader.manifest().tensors) {
    const ArrayType type = exported(tensor.type);
    const auto excerpts = reader.excerpts(tensor.best_weights(type.element), {0, type.count()});
    add(tensor.name, type, excerpts);
    // safetensors can't give one run of bytes two names.
    for (const std::string& alias : tensor.aliases) add(alias, type, excerpts);
  }
  for (const BufferRecord& buffer : reader.manifest().buffers) {
    add(buffer.name, exported(buffer.type), {reader.excerpt(buffer, 0)});
  }
  return plan;
}

}  // namespace

void export_weights(const std::string& folder, const std::string& path, std::optional<DType> dtype,
                    const Progress& progress) {
  require(!dtype || is_float(*dtype),
          "weights are exported in a floating-point type of 16 bits or more, not ",
          name_of(dtype.value_or(DType::float32)));
  Reader reader(folder);
  check_target(reader, path);
  Plan plan = plan_export(reader, dtype);
  const std::vector<std::size_t> order = plan.header.place();
  const std::string header = plan.header.encode();
  const std::size_t total = header.size() + plan.header.data_bytes();

  const std::string parent = parent_of(path);
  make_folder(parent);
  StagedFile staged(path, join(parent, cat(".shardwire-export-", random_id(), ".tmp")));
  std::size_t done = 0;
  const auto append = [&](const void* data, std::size_t bytes) {
    staged.file().write(done, data, bytes);
    done += bytes;
    progress(done, total);
  };
  append(header.data(), header.size());
  Converter converter;
  for (const std::size_t index : order) {
    const ElementType& type = plan.header.entries[index].type.element;
    for (const Excerpt& excerpt : plan.excerpts[index]) {
      excerpt.read([&](std::size_t, std::size_t count, const void* values) {
        append(converter.convert(values, excerpt.entry->type.element, type, count),
               count * type.bytes);
      });
    }
  }
  staged.publish();
  File::open_folder(parent).sync();
}

}  // namespace sw::checkpoint
