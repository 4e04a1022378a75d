#include "api/boundary.hpp"
#include "api/saving.hpp"

using sw::api::checked;
using sw::api::guard;
using sw::api::output;

namespace {

constexpr std::size_t kMaxReason = 1024;

sw_comm_config default_comm_config() {
  sw_comm_config config{};
  config.size = sizeof config;
  config.rank = SW_AUTO;
  config.world_size = SW_AUTO;
  config.device = SW_DEVICE_HOST;
  config.device_index = SW_AUTO;
  config.threads = SW_AUTO;
  config.timeout = SW_AUTO;
  return config;
}

sw_comm* make_handle(std::shared_ptr<sw::Communicator> comm) {
  return comm ? new sw_comm{{}, std::move(comm)} : nullptr;
}

}  // namespace

sw_status sw_comm_config_init(sw_comm_config* config, size_t size) {
  return guard([&] { sw::api::write_struct(default_comm_config(), config, size, "config"); });
}

sw_status sw_comm_create(const sw_comm_config* config, sw_comm** comm) {
  return guard([&] {
    output(comm, "comm") = nullptr;
    *comm = make_handle(
        sw::Communicator::create(sw::api::read_struct(config, default_comm_config(), "config")));
  });
}

sw_status sw_comm_split(sw_comm* comm, int32_t color, int32_t key, sw_comm** child) {
  return guard([&] {
    sw::Communicator& parent = *checked(comm, "comm").comm;
    if (child == nullptr) parent.refuse("the output child is null");
    output(child, "child") = nullptr;
    *child = make_handle(parent.split(color, key));
  });
}

sw_status sw_comm_abort(sw_comm* comm, const char* reason) {
  return guard([&] {
    std::string message = "aborted";
    if (reason != nullptr && *reason != '\0') {
      message.append(": ").append(reason, strnlen(reason, kMaxReason));
    }
    checked(comm, "comm").comm->abort({SW_ERROR_ABORTED, message});
  });
}

sw_status sw_comm_check(sw_comm* comm) {
  return guard([&] { checked(comm, "comm").comm->probe(); });
}

sw_status sw_comm_destroy(sw_comm* comm) {
  return guard([&] {
    if (comm == nullptr || comm->generation != sw::api::process_generation()) return;
    const std::unique_ptr<sw_comm> owner(comm);
    std::exception_ptr failed_save;
    try {
      sw::api::finish_saves_on(*comm->comm);
    } catch (...) {
      failed_save = std::current_exception();
    }
    // Other handles may keep the communicator's memory alive, but not its place in the job.
    comm->comm->close();
    if (comm->comm->keeps_borrowed()) {
      sw::fail(SW_ERROR_TIMEOUT,
               "NCCL is still revoking the borrowed ncclComm_t, and waits for a stalled rank; exit "
               "without destroying or aborting it");
    }
    if (failed_save) std::rethrow_exception(failed_save);
  });
}

sw_status sw_comm_get_info(sw_comm* comm, sw_comm_info* info, size_t size) {
  return guard(
      [&] { sw::api::write_struct(checked(comm, "comm").comm->info(), info, size, "info"); });
}

sw_status sw_comm_counter(sw_comm* comm, const char* key, int64_t* value) {
  return guard([&] { sw::api::read_counter(checked(comm, "comm").comm->counters(), key, value); });
}

sw_status sw_comm_counter_key(sw_comm* comm, int32_t index, const char** key) {
  return guard(
      [&] { sw::api::read_counter_key(checked(comm, "comm").comm->counters(), index, key); });
}
