// The handles of model.h, partition.h, reducer.h and optimizer.h, and what their calls share.
#pragma once

#include "api/boundary.hpp"
#include "checkpoint/saves.hpp"
#include "comm/agreement.hpp"
#include "optimizer/optimizer.hpp"

struct sw_model : sw::api::Handle {
  explicit sw_model(std::int64_t alignment) : model(alignment) {}
  sw::Model model;
};

// An optimizer's partition and reducer have no `owned`.
struct sw_partition : sw::api::Handle {
  struct Owned {
    Owned(const std::shared_ptr<sw::Communicator>& comm, std::shared_ptr<const sw::Model> model,
          const sw::PartitionOptions& options)
        : store(comm, std::move(model)), partition(store, options) {}
    sw::ShardStore store;
    sw::PassState pass{store.model()};
    sw::Partition partition;
    sw::Prefetcher prefetcher{partition};
    sw::PassDriver driver{store, pass, &prefetcher, nullptr};
  };

  void attach(sw::PassState& pass, sw::Partition& to, sw::Prefetcher& its_prefetcher,
              sw::PassDriver& its_driver) {
    state = &pass;
    partition = &to;
    prefetcher = &its_prefetcher;
    driver = &its_driver;
  }

  std::unique_ptr<Owned> owned;
  const sw::PassState* state = nullptr;
  sw::Partition* partition = nullptr;
  sw::Prefetcher* prefetcher = nullptr;
  sw::PassDriver* driver = nullptr;
};

struct sw_reducer : sw::api::Handle {
  struct Owned {
    Owned(const std::shared_ptr<sw::Communicator>& comm, std::shared_ptr<const sw::Model> model,
          const sw::ReducerOptions& options)
        : store(comm, std::move(model)), reducer(store, pass, options) {}
    sw::ShardStore store;
    sw::PassState pass{store.model()};
    sw::Reducer reducer;
    sw::PassDriver driver{store, pass, nullptr, &reducer};
  };

  void attach(sw::Reducer& to, sw::PassDriver& its_driver) {
    reducer = &to;
    driver = &its_driver;
  }

  std::unique_ptr<Owned> owned;
  sw::Reducer* reducer = nullptr;
  sw::PassDriver* driver = nullptr;
};

struct sw_optimizer : sw::api::Handle {
  std::unique_ptr<sw::Optimizer> optimizer;
  std::unique_ptr<sw::checkpoint::Saves> saves;
  sw_partition partition;
  sw_reducer reducer;
};

namespace sw::api {

Id to_id(std::int32_t value, const char* name);
// Nothing for SW_AUTO.
std::optional<std::size_t> to_setting(std::int64_t value, const char* name);
Pass to_pass(sw_pass value);
Sync to_sync(sw_sync value);
Join to_join(sw_join value);
sw_shard to_shard(const Window& window);
std::shared_ptr<const Model> copy_model(const sw_model* model);
sw_gather_memory to_memory(const sw_gather_memory& memory);
PartitionOptions to_options(const sw_partition_config& config);
ReducerOptions to_options(const sw_reducer_config& config);

// What a partition or a reducer is made from.
template <class Options>
struct Ingredients {
  std::shared_ptr<const Model> model;
  Options options;
};

// Collective. Clears the output `made`, and fails on every rank unless all give the same valid
// model and config.
template <class Config, class Made>
auto agree_on_ingredients(Communicator& comm, const Label& label, const sw_model* model,
                          const Config* config, const Config& defaults, Made** made,
                          const char* name) {
  Ingredients<decltype(to_options(defaults))> given;
  comm.agree(label, [&] {
    output(made, name) = nullptr;
    given = {copy_model(model), to_options(read_struct(config, defaults, "config"))};
  });
  require_same_everywhere(comm, given.options.describe() + given.model->describe(), label);
  return given;
}

// Refuses the partition or reducer of an optimizer.
template <class Made>
sw_status destroy_own(Made* handle, const char* name) {
  const sw_status status = guard([&] {
    require(handle == nullptr || handle->owned, "this ", name, " belongs to an optimizer");
  });
  return status == SW_OK ? destroy(handle) : status;
}

// Whether a refused call takes a call number. Those within a pass don't: most never communicate,
// and those that do carry the unit's name, so they can't pair with another.
enum class Refusal { local, numbered };

// Tells the peers of the exception that is being handled, so that none of them is left waiting.
void share_failure(Communicator& comm, Refusal refusal) noexcept;

// Runs a call that ranks make together. `body` refuses bad arguments before it changes anything.
template <class Body>
void together(Communicator& comm, Refusal refusal, sw_stream* stream, Body&& body) {
  comm.check();
  try {
    on_stream(comm, stream, body);
  } catch (...) {
    share_failure(comm, refusal);
    throw;
  }
}

// As together, for a call that all slices of a tensor-parallel model make.
template <class Body>
void across_slices(Reducer& reducer, sw_stream* stream, Body&& body) {
  reducer.slices().together([&] { together(reducer.comm(), Refusal::numbered, stream, body); });
}

inline Optimizer& optimizer_of(sw_optimizer* handle) {
  return *checked(handle, "optimizer").optimizer;
}

template <class Body>
sw_status call_optimizer(sw_optimizer* handle, Refusal refusal, sw_stream* stream, Body body) {
  return guard([&] { together(optimizer_of(handle).comm(), refusal, stream, body); });
}

template <class Step>
sw_status take_step(sw_optimizer* handle, sw_step_result* result, size_t size, sw_stream* stream,
                    Step step) {
  const auto body = [&](Stream& on) {
    if (result != nullptr) check_struct_size(size, first_size(result), "result");
    const StepResult taken = step(on);
    if (result != nullptr) {
      write_struct(sw_step_result{0, taken.grad_norm, taken.skipped ? 1 : 0}, result, size,
                   "result");
    }
  };
  return guard([&] { across_slices(optimizer_of(handle).reducer(), stream, body); });
}

}  // namespace sw::api
