#include "checkpoint/manifest.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "checkpoint/checksum.hpp"
#include "checkpoint/file.hpp"
#include "checkpoint/json.hpp"

namespace sw::checkpoint {
namespace {

constexpr std::string_view kSlicePrefix = "shardwire-slice-";
constexpr std::string_view kSealBegin = R"("checksum": ")";
constexpr std::string_view kSealEnd = "\"}\n";
// A manifest that fails its checksum is parsed only to name the cause, and only up to this size.
constexpr std::size_t kMaxDiagnosedBytes = std::size_t{1} << 20;
constexpr std::size_t kMinChunkBytes = 8;
constexpr std::size_t kMaxChunkBytes = std::size_t{16} << 20;
// Leaves a counter room to go on.
constexpr std::size_t kMaxCount = std::size_t{1} << 62;

constexpr std::array kGroupNumbers{
    std::pair{"lr", &GroupSettings::lr},
    std::pair{"weight_decay", &GroupSettings::weight_decay},
    std::pair{"beta1", &GroupSettings::beta1},
    std::pair{"beta2", &GroupSettings::beta2},
    std::pair{"eps", &GroupSettings::eps},
    std::pair{"momentum", &GroupSettings::momentum},
    std::pair{"dampening", &GroupSettings::dampening},
};

using OrderedJson = nlohmann::ordered_json;

template <class Record>
OrderedJson encode_all(const std::vector<Record>& records, OrderedJson (*encode)(const Record&)) {
  OrderedJson list = OrderedJson::array();
  for (const Record& record : records) list.push_back(encode(record));
  return list;
}

OrderedJson encode_file(const FileRecord& file) {
  return {{"name", file.name},
          {"bytes", file.bytes},
          {"header_checksum", file.header_checksum},
          {"table_checksum", file.table_checksum.value_or("")}};
}

OrderedJson encode_state(const StateRecord& state) {
  return {{"name", state.name}, {"dtype", state.element.name}};
}

OrderedJson encode_rule(const RuleRecord& rule) {
  return {{"name", rule.name},
          {"built_in", rule.built_in},
          {"states", encode_all(rule.states, encode_state)}};
}

OrderedJson encode_group(const GroupRecord& record) {
  const GroupSettings& group = record.settings;
  OrderedJson object{{"rule", record.rule}};
  for (const auto& [key, member] : kGroupNumbers) object[key] = group.*member;
  object["nesterov"] = group.nesterov;
  object["maximize"] = group.maximize;
  return object;
}

OrderedJson encode_optimizer(const OptimizerRecord& optimizer) {
  const LossScale& scale = optimizer.loss_scale;
  return {{"loss_scale",
           {{"dynamic", optimizer.dynamic_scale},
            {"scale", scale.scale},
            {"clean_steps", scale.clean_steps},
            {"overflows", scale.overflows}}},
          {"rules", encode_all(optimizer.rules, encode_rule)},
          {"groups", encode_all(optimizer.groups, encode_group)}};
}

OrderedJson encode_range(const RangeRecord& range) {
  return {{"rank", range.rank}, {"begin", range.begin}, {"count", range.count}};
}

OrderedJson encode_tensor(const TensorRecord& tensor) {
  OrderedJson object{{"name", tensor.name},
                     {"aliases", tensor.aliases},
                     {"dtype", tensor.type.element.name},
                     {"shape", tensor.type.shape}};
  if (tensor.group) {
    object["group"] = *tensor.group;
    object["steps"] = tensor.steps;
  }
  object["ranges"] = encode_all(tensor.ranges, encode_range);
  if (!tensor.state_ranges.empty()) {
    object["state_ranges"] = encode_all(tensor.state_ranges, encode_range);
  }
  if (tensor.data_rank) object["data_rank"] = *tensor.data_rank;
  return object;
}

OrderedJson encode_buffer(const BufferRecord& buffer) {
  return {{"name", buffer.name}, {"dtype", buffer.type.element.name}, {"shape", buffer.type.shape}};
}

FileRecord decode_file(const Json& object, std::size_t version) {
  const std::string name = object["name"].text();
  if (name.empty() || name == "." || name == ".." || name.find('/') != std::string::npos ||
      name.find('\0') != std::string::npos) {
    object.reject(cat("names ", quote(name), ", which is outside the checkpoint's folder"));
  }
  FileRecord file{name, object["bytes"].count(kMaxCount), object["header_checksum"].text()};
  if (version > 1) file.table_checksum = object["table_checksum"].text();
  return file;
}

RuleRecord decode_rule(const Json& object) {
  RuleRecord rule{object["name"].text(), object["built_in"].flag()};
  object["states"].for_items([&](const Json& state) {
    const std::string name = state["name"].text();
    if (rule.find(name) != nullptr) state.reject(cat("names ", quote(name), " a second time"));
    if (rule.states.size() == kMaxStatesOfRule) {
      state.reject(cat("passes the limit of ", kMaxStatesOfRule, " states"));
    }
    rule.add_state(name, ElementType::from_json(state));
  });
  return rule;
}

// Version 1 has one rule, a built-in one, and keys that start with the names of its moments.
RuleRecord migrate_algorithm(const Json& optimizer) {
  const std::string name = optimizer["algorithm"].text();
  for (const Algorithm algorithm :
       {Algorithm::adamw, Algorithm::adam, Algorithm::sgd, Algorithm::sgd_momentum}) {
    RuleRecord rule = built_in_rule(algorithm);
    for (StateRecord& state : rule.states) state.prefix = state.name;
    if (rule.name == name) return rule;
  }
  optimizer.reject(cat("has the unknown algorithm ", quote(name)));
}

GroupSettings decode_settings(const Json& object) {
  GroupSettings group;
  for (const auto& [key, member] : kGroupNumbers) group.*member = object[key].number();
  group.nesterov = object["nesterov"].flag();
  group.maximize = object["maximize"].flag();
  return group;
}

OptimizerRecord decode_optimizer(const Json& object, std::size_t version) {
  OptimizerRecord optimizer;
  std::vector<RuleRecord>& rules = optimizer.rules;
  if (version == 1) {
    rules = {migrate_algorithm(object)};
  } else {
    object["rules"].for_items([&](const Json& rule) { rules.push_back(decode_rule(rule)); });
  }
  object["groups"].for_items([&](const Json& group) {
    const std::size_t rule = version == 1 ? 0 : group["rule"].count(kMaxCount);
    if (rule >= rules.size()) group.reject("has a rule that does not exist");
    optimizer.groups.push_back({rule, decode_settings(group)});
  });
  const Json scale = object["loss_scale"];
  optimizer.dynamic_scale = scale["dynamic"].flag();
  optimizer.loss_scale = {scale["scale"].number(),
                          static_cast<std::int64_t>(scale["clean_steps"].count(kMaxCount)),
                          static_cast<std::int64_t>(scale["overflows"].count(kMaxCount))};
  if (optimizer.loss_scale.scale <= 0) scale.reject("is not positive");
  return optimizer;
}

std::vector<RangeRecord> decode_ranges(const Json& list, std::size_t files,
                                       const TensorRecord& tensor) {
  std::vector<RangeRecord> ranges;
  const std::size_t total = tensor.type.count();
  std::size_t end = 0;
  std::unordered_set<std::size_t> ranks;
  list.for_items([&](const Json& object) {
    const RangeRecord range{object["rank"].count(files - 1), object["begin"].count(total),
                            object["count"].count(total)};
    const char* fault = nullptr;
    if (range.count == 0) fault = "is empty";
    if (!ranks.insert(range.rank).second) fault = "repeats a rank";
    if (range.begin + range.count > total) fault = "passes the end";
    if (range.begin > end) fault = "leaves a gap";
    if (range.begin < end) fault = "overlaps the range before it";
    if (fault != nullptr) object.reject(cat(fault, ", in ", quote(tensor.name)));
    end += range.count;
    ranges.push_back(range);
  });
  if (end != total) {
    list.reject(cat("cover ", end, " of the ", total, " elements of ", quote(tensor.name)));
  }
  return ranges;
}

TensorRecord decode_tensor(const Json& object, const Manifest& manifest) {
  TensorRecord tensor;
  tensor.name = object["name"].text();
  object["aliases"].for_items([&](const Json& alias) { tensor.aliases.push_back(alias.text()); });
  tensor.type = ArrayType::from_json(object);
  const std::size_t files = manifest.files.size();
  tensor.ranges = decode_ranges(object["ranges"], files, tensor);
  if (object.has("group")) {
    tensor.group = object["group"].count(kMaxCount);
    tensor.steps = object["steps"].count(kMaxCount);
    if (!manifest.optimizer || *tensor.group >= manifest.optimizer->groups.size()) {
      object.reject("is in a group that does not exist");
    }
    const std::optional<DType> dtype = tensor.type.element.dtype;
    if (!dtype || !is_trainable(*dtype)) object.reject("has a group, but no type that is trained");
    if (object.has("state_ranges")) {
      tensor.state_ranges = decode_ranges(object["state_ranges"], files, tensor);
    }
    if (object.has("data_rank")) tensor.data_rank = object["data_rank"].count(files - 1);
  }
  return tensor;
}

std::size_t decode_version(const Json& root, const std::string& source, bool sealed) {
  if (!root.has("format") || root["format"].text() != kFormatName) {
    refuse(source, " is not the manifest of a Shardwire checkpoint");
  }
  const std::size_t version = root["version"].count(kMaxCount);
  if (version == 0 || version > kFormatVersion) {
    refuse(source, " has format version ", version, ", but this release reads versions 1 to ",
           kFormatVersion, "; it needs a newer Shardwire", sealed ? "" : ", or is damaged");
  }
  return version;
}

void check_totals(const Manifest& manifest, const std::string& source) {
  std::unordered_set<std::string_view> names;
  std::size_t elements = 0;
  const auto add = [&](const std::string& name, const ArrayType& type) {
    if (!names.insert(name).second) refuse(source, " lists ", quote(name), " twice");
    elements += type.count();
    // Far above any model, and low enough that no sum of bytes wraps.
    if (elements > kMaxElements * 16) refuse(source, " lists more than 2^52 elements");
  };
  for (const TensorRecord& tensor : manifest.tensors) {
    add(tensor.name, tensor.type);
    for (const std::string& alias : tensor.aliases) add(alias, tensor.type);
  }
  for (const BufferRecord& buffer : manifest.buffers) add(buffer.name, buffer.type);
}

Manifest decode_body(const Json& root, std::size_t version) {
  Manifest manifest;
  manifest.chunk_bytes = root["chunk_bytes"].count(kMaxChunkBytes);
  if (manifest.chunk_bytes < kMinChunkBytes || !std::has_single_bit(manifest.chunk_bytes)) {
    root["chunk_bytes"].reject("is not a power of two from 8 on");
  }
  if (root.has("slice")) {
    const Json slice = root["slice"];
    manifest.slice = {slice["index"].count(kMaxCount), slice["count"].count(kMaxCount)};
    if (manifest.slice->index >= manifest.slice->count) slice.reject("has an index past its count");
    if (slice.has("save")) manifest.slice->save = slice["save"].text();
  }
  if (root.has("writer")) {
    manifest.writer = {root["writer"]["job"].text(), root["writer"]["rank"].count(kMaxCount)};
  }
  // A reader keeps a header for each entry, so one file listed often would take unbounded memory.
  std::unordered_set<std::string> names;
  root["files"].for_items([&](const Json& file) {
    const std::string& name = manifest.files.emplace_back(decode_file(file, version)).name;
    if (!names.insert(name).second) file.reject(cat("names ", quote(name), " a second time"));
  });
  if (manifest.files.empty()) root["files"].reject("is empty");
  if (root.has("optimizer")) manifest.optimizer = decode_optimizer(root["optimizer"], version);
  root["tensors"].for_items(
      [&](const Json& tensor) { manifest.tensors.push_back(decode_tensor(tensor, manifest)); });
  root["buffers"].for_items([&](const Json& buffer) {
    manifest.buffers.push_back({buffer["name"].text(), ArrayType::from_json(buffer)});
  });
  return manifest;
}

}  // namespace

std::string buffer_key(const std::string& buffer) { return "buffer/" + buffer; }

std::string data_key(const std::string& tensor) { return "data/" + tensor; }

StoredArray TensorRecord::weights() const { return {"weights/" + name, type.element, ranges}; }

StoredArray TensorRecord::master() const {
  return {"master/" + name, element_type(DType::float32), ranges};
}

StoredArray TensorRecord::state(const StateRecord& record) const {
  return {record.prefix + "/" + name, record.element, state_ranges.empty() ? ranges : state_ranges};
}

std::string SliceRecord::describe() const {
  return cat("slice ", index, " of a tensor-parallel model in ", count, " slices");
}

std::string SliceRecord::folder_name() const { return cat(kSlicePrefix, index, "-of-", count); }

bool same_slice(const std::optional<SliceRecord>& a, const std::optional<SliceRecord>& b) {
  return a && b ? a->index == b->index && a->count == b->count : !a && !b;
}

std::string describe_slice(const std::optional<SliceRecord>& slice) {
  return slice ? slice->describe() : "a whole model";
}

std::string Manifest::encode() const {
  OrderedJson root{
      {"format", kFormatName}, {"version", kFormatVersion}, {"chunk_bytes", chunk_bytes}};
  if (slice) root["slice"] = {{"index", slice->index}, {"count", slice->count}};
  if (slice && !slice->save.empty()) root["slice"]["save"] = slice->save;
  if (writer) root["writer"] = {{"job", writer->job}, {"rank", writer->rank}};
  root["files"] = encode_all(files, encode_file);
  if (optimizer) root["optimizer"] = encode_optimizer(*optimizer);
  root["tensors"] = encode_all(tensors, encode_tensor);
  root["buffers"] = encode_all(buffers, encode_buffer);
  std::string text = dump_lines(root);
  text.pop_back();  // The seal is the last member, and closes the object itself.
  return seal(std::move(text) + ",\n ");
}

Manifest Manifest::decode(std::string_view text, const std::string& path) {
  const std::string source = cat("\"", path, "\"");
  if (text.size() > kMaxJsonBytes) refuse(source, " passes the limit of 64 MiB");
  const bool sealed = is_sealed(text);
  if (sealed || text.size() <= kMaxDiagnosedBytes) {
    const Json root = Json::parse(text, source);
    Manifest manifest = decode_body(root, decode_version(root, source, sealed));
    check_totals(manifest, source);
    if (sealed) return manifest;
  }
  refuse(source, " is damaged, truncated or edited: it fails its checksum");
}

std::optional<std::string> describe_other_kind(const std::string& folder,
                                               const std::optional<SliceRecord>& slice) {
  if (kind_of(folder) != PathKind::folder) return std::nullopt;
  if (slice && kind_of(join(folder, kManifestName)) != PathKind::absent) {
    return "the manifest.json of a whole model or of a single slice";
  }
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(kSlicePrefix) || kind_of(join(folder, name)) != PathKind::folder)
      continue;
    if (slice && name.ends_with(cat("-of-", slice->count))) continue;
    return cat("slices of a tensor-parallel model, such as ", quote(name));
  }
  return std::nullopt;
}

void refuse_slices(const std::string& folder, const std::string& found) {
  refuse("\"", folder, "\" holds ", found,
         ", and this call reads only whole models. Shardwire does not know how the tensors were "
         "cut, so it can't join them; load the slices into optimizers that have all_slices");
}

std::string read_manifest_text(const std::string& folder, std::string_view name) {
  const std::string path = join(folder, name);
  if (kind_of(path) == PathKind::absent) {
    const PathKind kind = kind_of(folder);
    if (const auto slices = describe_other_kind(folder, std::nullopt))
      refuse_slices(folder, *slices);
    if (kind == PathKind::folder && kind_of(join(folder, "latest")) == PathKind::file) {
      refuse("there is no checkpoint at \"", folder,
             "\": give the folder inside it that its file \"latest\" names");
    }
    refuse("there is no checkpoint at \"", folder, "\": ",
           kind == PathKind::folder   ? "the folder has no manifest.json, so no save to it finished"
           : kind == PathKind::absent ? "it does not exist"
                                      : "it is not a folder");
  }
  const File file = File::open(path);
  const std::size_t size = file.size();
  if (size > kMaxJsonBytes) {
    refuse("\"", path, "\" is too large: it has ", format_bytes(size), ", above the limit of ",
           format_bytes(kMaxJsonBytes));
  }
  return file.read(0, size);
}

std::string seal(std::string body) {
  body += kSealBegin;
  return cat(body, checksum(body), kSealEnd);
}

bool is_sealed(std::string_view text) {
  const std::size_t tail = kChecksumDigits + kSealEnd.size();
  if (text.size() < tail || !text.ends_with(kSealEnd)) return false;
  const std::string_view covered = text.substr(0, text.size() - tail);
  return covered.ends_with(kSealBegin) &&
         text.substr(covered.size(), kChecksumDigits) == checksum(covered);
}

}  // namespace sw::checkpoint
