// The handles of model.h, partition.h, reducer.h and optimizer.h, and what their calls share.
#pragma once

#include "api/boundary.hpp"
#include "optimizer/optimizer.hpp"

struct sw_model : sw::api::Handle {
  explicit sw_model(std::int64_t alignment) : model(alignment) {}
  sw::Model model;
};

// An optimizer's partition and reducer have no `owned`.
struct sw_partition : sw::api::Handle {
  struct Owned {
    Owned(std::shared_ptr<sw::Communicator> comm, std::shared_ptr<const sw::Model> model,
          const sw::PartitionOptions& options)
        : store(std::move(comm), std::move(model)), partition(store, options) {}
    sw::ShardStore store;
    sw::PassState pass{store.model()};
    sw::Partition partition;
    sw::Prefetcher prefetcher{partition, pass};
  };

  void attach(sw::PassState& pass, sw::Partition& to, sw::Prefetcher& its_prefetcher) {
    partition = &to;
    prefetcher = &its_prefetcher;
    driver = std::make_unique<sw::PassDriver>(pass, prefetcher, nullptr);
  }

  std::unique_ptr<Owned> owned;
  sw::Partition* partition = nullptr;
  sw::Prefetcher* prefetcher = nullptr;
  std::unique_ptr<sw::PassDriver> driver;
};

struct sw_reducer : sw::api::Handle {
  struct Owned {
    Owned(std::shared_ptr<sw::Communicator> comm, std::shared_ptr<const sw::Model> model,
          const sw::ReducerOptions& options)
        : store(std::move(comm), std::move(model)), reducer(store, pass, options) {}
    sw::ShardStore store;
    sw::PassState pass{store.model()};
    sw::Reducer reducer;
  };

  void attach(sw::PassState& pass, sw::Reducer& to) {
    reducer = &to;
    driver = std::make_unique<sw::PassDriver>(pass, nullptr, reducer);
  }

  std::unique_ptr<Owned> owned;
  sw::Reducer* reducer = nullptr;
  std::unique_ptr<sw::PassDriver> driver;
};

struct sw_optimizer : sw::api::Handle {
  std::unique_ptr<sw::Optimizer> optimizer;
  sw_partition partition;
  sw_reducer reducer;
};

namespace sw::api {

Id to_id(std::int32_t value, const char* name);
// Nothing for SW_AUTO.
std::optional<std::size_t> to_setting(std::int64_t value, const char* name);
Pass to_pass(sw_pass value);
Sync to_sync(sw_sync value);
sw_shard to_shard(const Window& window);
std::shared_ptr<const Model> copy_model(const sw_model* model);
sw_gather_memory to_memory(const sw_gather_memory& memory);
PartitionOptions to_options(const sw_partition_config& config);
ReducerOptions to_options(const sw_reducer_config& config);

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

}  // namespace sw::api
