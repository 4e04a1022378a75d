#include "comm/transports/ucx/context.hpp"

#include <algorithm>
#include <array>
#include <fstream>

#include "comm/transports/ucx/log.hpp"
#include "comm/transports/ucx/site.hpp"

namespace sw::ucx {
namespace {

constexpr std::size_t kSocketBufferBytes = std::size_t{4} << 20;
// UCX's own values, which are only ever raised.
constexpr double kKeepIdleSeconds = 10;
constexpr double kUdSeconds = 30;

bool socket_buffers_may_reach(std::size_t bytes) {
  return std::ranges::all_of(std::array{"rmem_max", "wmem_max"}, [bytes](const char* name) {
    std::size_t limit = 0;
    std::ifstream(cat("/proc/sys/net/core/", name)) >> limit;
    return limit >= bytes;
  });
}

std::string as_time(double seconds) { return cat(static_cast<std::int64_t>(seconds) + 1, "s"); }

class Config {
 public:
  Config() {
    ucp_config_t* read = nullptr;
    check(api_.ucp_config_read(nullptr, nullptr, &read), "read its settings");
    config_.reset(read);
  }

  [[nodiscard]] ucp_config_t* get() const { return config_.get(); }
  [[nodiscard]] bool left_open(const char* name) const { return !site_.has(cat("UCX_", name)); }

  void prefer(const char* name, const std::string& value) {
    if (!left_open(name)) return;
    check(api_.ucp_config_modify(get(), name, value.c_str()), cat("take its setting ", name));
  }

  // Releases differ in which settings their transports have, so a refusal is no error.
  void prefer_if_known(const char* name, const std::string& value) {
    if (!left_open(name)) return;
    api_.ucp_config_modify(get(), name, value.c_str());
    forget_log();
  }

  // They also differ in whether a setting of this transport takes its prefix.
  void prefer_for_tcp(const char* name, const std::string& value) {
    const std::string prefixed = cat("TCP_", name);
    if (!left_open(prefixed.c_str())) return;
    prefer_if_known(name, value);
    prefer_if_known(prefixed.c_str(), value);
  }

 private:
  const Library& api_ = library();
  SiteSettings site_{api_.folder};
  std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config_{nullptr, api_.ucp_config_release};
};

void tune_tcp(Config& config, const WaitLimits& limits) {
  // Each system call moves half of a large chunk and its header. The default of 8 KiB is for
  // latency.
  config.prefer_for_tcp("TX_SEG_SIZE", "260k");
  config.prefer_for_tcp("RX_SEG_SIZE", "260k");
  // The kernel's own tuning starts too small for a chunk. Where it would cap a fixed size below
  // what that tuning reaches, the tuning is the better choice.
  if (socket_buffers_may_reach(kSocketBufferBytes)) {
    config.prefer_for_tcp("SNDBUF", cat(kSocketBufferBytes));
    config.prefer_for_tcp("RCVBUF", cat(kSocketBufferBytes));
  }
  // A blocking connect to a machine that has gone would outlast every deadline.
  config.prefer_for_tcp("CONN_NB", "y");
  config.prefer_for_tcp("BRIDGE_ENABLE", "y");
  if (limits.silence > kKeepIdleSeconds) config.prefer_for_tcp("KEEPIDLE", as_time(limits.silence));
}

// Over UD the process answers, not the adapter, so a rank that is stopped looks dead.
void tune_ud(Config& config, const WaitLimits& limits) {
  constexpr std::array kNames{"UD_TIMEOUT", "UD_VERBS_TIMEOUT", "UD_MLX5_TIMEOUT"};
  if (!std::ranges::all_of(kNames, [&](const char* name) { return config.left_open(name); }))
    return;
  for (const char* name : kNames)
    config.prefer_if_known(name, as_time(limits.timeout + kUdSeconds));
}

}  // namespace

Context::Context(const net::WireOptions& options) {
  Config config;
  const std::string& interface = options.interface.name;
  const std::vector<RdmaPort> ports = list_rdma_ports();
  if (config.left_open("NET_DEVICES")) {
    devices = devices_beside(interface, options.interface_chosen, ports);
    config.prefer("NET_DEVICES", devices);
    rdma = devices != interface;
  } else {
    const std::string named = environment("UCX_NET_DEVICES");
    devices = named.empty() ? "the UCX_NET_DEVICES of ucx.conf" : "UCX_NET_DEVICES=" + named;
    rdma = !ports.empty();
  }
  // UCX's shared memory can't report a peer's failure, and only host memory comes here.
  config.prefer("TLS", "^sm,self,cuda,rocm");
  config.prefer("KEEPALIVE_INTERVAL", "inf");
  if (rdma) {
    tune_ud(config, options.limits);
  } else {
    // A rendezvous saves RDMA a copy. Over TCP it saves none, and costs a round trip.
    config.prefer("RNDV_THRESH", "inf");
  }
  tune_tcp(config, options.limits);

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  params.estimated_num_eps = static_cast<std::size_t>(options.self.size);
  ucp_context_h started = nullptr;
  // Only the interface of 1.13 is used, so a build with later headers also runs on that release.
  check(library().ucp_init_version(1, 13, &params, config.get(), &started),
        cat("start on ", devices));
  handle.reset(started);
}

}  // namespace sw::ucx
