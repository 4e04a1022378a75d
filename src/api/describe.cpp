#include <nlohmann/json.hpp>

#include "api/boundary.hpp"
#include "base/config.hpp"
#include "comm/transports/ucx/availability.hpp"
#include "device/limits.hpp"
#include "device/topology.hpp"
#include "kernels/cpu/kernels.hpp"

#ifdef SHARDWIRE_WITH_CUDA
#include "comm/transports/nccl/availability.hpp"
#include "device/cuda/cuda_device.hpp"
#endif

namespace sw::api {
namespace {

using Json = nlohmann::ordered_json;

const std::string& version() {
  static const std::string kVersion =
      cat(SW_VERSION_MAJOR, ".", SW_VERSION_MINOR, ".", SW_VERSION_PATCH);
  return kVersion;
}

Json built(const std::string& why_unavailable) {
  Json part{{"built", true}, {"available", why_unavailable.empty()}};
  if (!why_unavailable.empty()) part["reason"] = why_unavailable;
  return part;
}

Json not_built(const char* why) {
  return {{"built", false}, {"available", false}, {"reason", why}};
}

Json backends() {
  Json parts{{"shm", built("")},
             {"tcp", built("")},
             {"cuda", not_built("built without CUDA: " SHARDWIRE_CUDA_DETAIL)},
             {"ucx", not_built("built without UCX: " SHARDWIRE_UCX_DETAIL)},
             {"hwloc", not_built("built without hwloc: " SHARDWIRE_HWLOC_DETAIL)}};
#ifdef SHARDWIRE_WITH_CUDA
  const std::string no_gpu = cuda_unavailable_reason();
  parts["cuda"] = built(no_gpu.empty() ? nccl::unavailable_reason() : no_gpu);
#endif
#ifdef SHARDWIRE_WITH_UCX
  parts["ucx"] = built(ucx::unavailable_reason());
#endif
#ifdef SHARDWIRE_WITH_HWLOC
  parts["hwloc"] = built(hwloc_unavailable_reason());
#endif
  return parts;
}

Json topology() {
  const Machine& machine = Machine::current();
  return {{"packages", machine.packages},
          {"numa_nodes", std::max<std::size_t>(machine.nodes.size(), 1)},
          {"cores", machine.cores.size()},
          {"allowed_cpus", process_cpus().size()},
          {"free_memory_bytes", free_memory_bytes()}};
}

const std::string& description() {
  static const std::string kText = Json{
      {"version", version()},
      {"backends", backends()},
      {"vector_target", cpu::target_name()},
      {"topology", topology()}}.dump(-1, ' ', false, Json::error_handler_t::replace);
  return kText;
}

}  // namespace
}  // namespace sw::api

sw_status sw_version(const char** version) {
  return sw::api::guard([&] { sw::api::output(version, "version") = sw::api::version().c_str(); });
}

sw_status sw_describe(const char** json) {
  return sw::api::guard([&] { sw::api::output(json, "json") = sw::api::description().c_str(); });
}
