#include "checkpoint/checkpoint.hpp"

#include <unordered_set>

#include "api/saving.hpp"
#include "checkpoint/export.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/reader.hpp"
#include "comm/agreement.hpp"

using namespace sw;
using namespace sw::api;
using namespace sw::checkpoint;

struct sw_extras : Handle {
  Extras extras;
  std::unordered_set<std::string> buffer_names;
};

namespace {

constexpr std::size_t kMaxNameBytes = 4096;
constexpr int32_t kLoadFlags = SW_CHECKPOINT_WEIGHTS_ONLY | SW_CHECKPOINT_PARTIAL;
constexpr int32_t kSaveFlags = kLoadFlags | SW_CHECKPOINT_BACKGROUND;

std::string to_path(const char* path, const char* name) {
  require(path != nullptr && *path != '\0', name, " is null or empty");
  return path;
}

std::string to_bytes(const void* data, int64_t bytes) {
  const std::size_t size = to_size(bytes, "bytes");
  require(data != nullptr || size == 0, "data is null");
  return size == 0 ? std::string() : std::string(static_cast<const char*>(data), size);
}

void give_bytes(std::string_view source, const void** data, int64_t* bytes) {
  output(data, "data") = source.data();
  output(bytes, "bytes") = static_cast<int64_t>(source.size());
}

ArrayType to_array_type(const char* type, const int64_t* shape, int32_t dimensions) {
  require(type != nullptr, "type is null");
  const std::optional<ElementType> element = element_type(type);
  require(element.has_value(), quote(type), " is not a safetensors type, such as F32 or BOOL");
  const std::size_t count = to_size(dimensions, "dimensions");
  require(count <= kMaxDimensions, "a buffer has at most 16 dimensions, not ", count);
  require(count == 0 || shape != nullptr, "shape is null");
  ArrayType array{*element, {}};
  for (std::size_t i = 0; i < count; ++i) array.shape.push_back(to_size(shape[i], "a dimension"));
  require(checked_count(array.shape).has_value(), "a buffer has at most 2^48 elements");
  return array;
}

std::string describe_flags(const Request& request) {
  return cat("the flags weights only = ", int{request.weights_only},
             ", partial = ", int{request.partial}, request.background ? ", in the background" : "",
             "\n");
}

// What the ranks of a slice must agree on, a line each. They may spell the folder differently.
std::string describe(const Request& request) {
  std::string lines = describe_flags(request);
  if (request.extras == nullptr) return lines;
  for (const CallerBuffer& buffer : request.extras->buffers) {
    lines += cat("the buffer ", to_json(buffer.name), ", ", buffer.type.describe(), "\n");
  }
  return lines;
}

void check_no_name_twice(const Model& model, const sw_extras& extras) {
  const auto check = [&](const std::string& name) {
    require(!extras.buffer_names.contains(name), quote(name), " names a tensor and a buffer");
  };
  for (const TensorSpec& tensor : model.tensors()) {
    check(tensor.name);
    for (const std::string& alias : tensor.aliases) check(alias);
  }
}

// Collective, so that one rank's bad argument is an error on all.
Request to_request(Optimizer& optimizer, const char* path, int32_t flags, int32_t known_flags,
                   sw_extras* extras, sw_stream* stream, const char* call) {
  Communicator& comm = optimizer.comm();
  const Label label{call};
  const Slices& slices = optimizer.slices();
  together(comm, Refusal::numbered, stream, [&](Stream& on) { comm.join(label, on); });
  Request request;
  slices.everyone().agree(label, [&] {
    request.folder = to_path(path, "path");
    require((flags & ~known_flags) == 0, "flags is ", flags, ", which has unknown bits");
    request.weights_only = (flags & SW_CHECKPOINT_WEIGHTS_ONLY) != 0 ||
                           optimizer.options().algorithm == Algorithm::none;
    request.partial = (flags & SW_CHECKPOINT_PARTIAL) != 0;
    request.background = (flags & SW_CHECKPOINT_BACKGROUND) != 0;
    if (extras != nullptr) {
      request.extras = &checked(extras, "extras").extras;
      check_no_name_twice(optimizer.model(), *extras);
    }
    optimizer.pass().require_between_passes(Track::gradients, call);
    request.stream = &resolve(comm, stream);
    comm.synchronize(*request.stream);
  });
  slices.agree(label, [&] { require_same_everywhere(comm, describe(request), label); });
  if (slices.several()) require_same_everywhere(slices.everyone(), describe_flags(request), label);
  return request;
}

}  // namespace

sw_status sw_extras_create(sw_extras** extras) {
  return guard([&] {
    sw_extras*& result = output(extras, "extras");
    result = new sw_extras;
  });
}

sw_status sw_extras_destroy(sw_extras* extras) { return destroy(extras); }

sw_status sw_extras_add_buffer(sw_extras* extras, const char* name, const char* type,
                               const int64_t* shape, int32_t dimensions, void* data) {
  return guard([&] {
    sw_extras& handle = checked(extras, "extras");
    require(name != nullptr, "name is null");
    CallerBuffer buffer{name, to_array_type(type, shape, dimensions),
                        static_cast<std::byte*>(data)};
    require(buffer.name.size() <= kMaxNameBytes, "a name has at most ", kMaxNameBytes, " bytes");
    const std::string text = to_json(buffer.name);
    require(data != nullptr || buffer.type.count() == 0, "the data of ", text, " is null");
    require(handle.buffer_names.insert(name).second, "there is already a buffer ", text);
    handle.extras.buffers.push_back(std::move(buffer));
  });
}

sw_status sw_extras_set_data(sw_extras* extras, const void* data, int64_t bytes) {
  return guard([&] {
    std::string& target = checked(extras, "extras").extras.data;
    target = to_bytes(data, bytes);
  });
}

sw_status sw_extras_get_data(sw_extras* extras, const void** data, int64_t* bytes) {
  return guard([&] { give_bytes(checked(extras, "extras").extras.data, data, bytes); });
}

sw_status sw_extras_set_tensor_data(sw_extras* extras, int32_t tensor, const void* data,
                                    int64_t bytes) {
  return guard([&] {
    auto& all = checked(extras, "extras").extras.tensor_data;
    const Id id = to_size(tensor, "tensor");
    std::string copy = to_bytes(data, bytes);
    all.erase(id);
    if (!copy.empty()) all.emplace(id, std::move(copy));
  });
}

sw_status sw_extras_get_tensor_data(sw_extras* extras, int32_t tensor, const void** data,
                                    int64_t* bytes) {
  return guard([&] {
    const auto& all = checked(extras, "extras").extras.tensor_data;
    const auto found = all.find(to_size(tensor, "tensor"));
    give_bytes(found == all.end() ? std::string_view("") : found->second, data, bytes);
  });
}

sw_status sw_checkpoint_save(sw_optimizer* optimizer, const char* path, int32_t flags,
                             sw_extras* extras, sw_stream* stream) {
  return guard([&] {
    Optimizer& source = optimizer_of(optimizer);
    source.slices().together([&] {
      const Request request =
          to_request(source, path, flags, kSaveFlags, extras, stream, "saving a checkpoint");
      try {
        optimizer->saves->wait();
      } catch (const Error& error) {
        source.slices().everyone().check();
        fail(error.status(), error.what(),
             ". That was an earlier save; this one was not made, and can be called again");
      }
      if (request.background) track_saves(*optimizer);
      optimizer->saves->save(request);
    });
  });
}

sw_status sw_checkpoint_poll(sw_optimizer* optimizer, int32_t* done) {
  return guard([&] {
    Saves& saves = *checked(optimizer, "optimizer").saves;
    output(done, "done") = 1;
    saves.poll();
    *done = saves.pending() ? 0 : 1;
  });
}

sw_status sw_checkpoint_wait(sw_optimizer* optimizer) {
  return guard([&] { checked(optimizer, "optimizer").saves->wait(); });
}

sw_status sw_checkpoint_load(sw_optimizer* optimizer, const char* path, int32_t flags,
                             sw_extras* extras, sw_stream* stream) {
  return guard([&] {
    Optimizer& target = optimizer_of(optimizer);
    target.slices().together([&] {
      const Request request =
          to_request(target, path, flags, kLoadFlags, extras, stream, "loading a checkpoint");
      finish_saves_on(target.comm());
      load(target, request);
    });
  });
}

sw_status sw_checkpoint_read_data(const char* path, int32_t rank, sw_extras* extras) {
  return guard([&] {
    std::string& target = checked(extras, "extras").extras.data;
    target = Reader(to_path(path, "path")).read_extra(to_size(rank, "rank"));
  });
}

sw_status sw_checkpoint_export(const char* path, const char* file, sw_dtype dtype,
                               sw_progress_fn progress, void* user) {
  return guard([&] {
    std::optional<DType> type;
    if (dtype != SW_AUTO) type = to_dtype(dtype);
    const auto report = [&](std::size_t done, std::size_t total) {
      if (progress != nullptr &&
          progress(user, static_cast<int64_t>(done), static_cast<int64_t>(total)) != 0) {
        fail(SW_ERROR_CALLBACK, "the progress callback ended the export");
      }
    };
    export_weights(to_path(path, "path"), to_path(file, "file"), type, report);
  });
}
