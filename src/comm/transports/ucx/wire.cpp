#include "comm/transports/net/wire.hpp"

#include <glob.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "comm/transports/ucx/library.hpp"

namespace sw::ucx {
namespace {

constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};
constexpr std::size_t kSocketBufferBytes = std::size_t{4} << 20;
constexpr double kCloseSeconds = 0.25;

ucp_tag_t tag_of(int sender, net::Phase phase) {
  return static_cast<ucp_tag_t>(phase) << 32U | static_cast<ucp_tag_t>(sender);
}

// "eth0,mlx5_0:1". Left to itself, UCX spreads TCP over every interface, reachable or not.
std::string devices_beside(const std::string& interface) {
  constexpr std::string_view kFolder = "/sys/class/infiniband/";
  std::string devices = interface;
  glob_t ports{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is only so when it expands a tilde.
  if (glob(cat(kFolder, "*/ports/*").c_str(), 0, nullptr, &ports) == 0) {
    for (const std::string_view path : std::span(ports.gl_pathv, ports.gl_pathc)) {
      const std::string_view port = path.substr(kFolder.size());
      devices += cat(",", port.substr(0, port.find('/')), ":", port.substr(port.rfind('/') + 1));
    }
  }
  globfree(&ports);
  return devices;
}

bool socket_buffers_may_reach(std::size_t bytes) {
  return std::ranges::all_of(std::array{"rmem_max", "wmem_max"}, [bytes](const char* name) {
    std::size_t limit = 0;
    std::ifstream(cat("/proc/sys/net/core/", name)) >> limit;
    return limit >= bytes;
  });
}

ucp_context_h make_context(const std::string& interface) {
  const Library& api = library();
  ucp_config_t* read = nullptr;
  check(api.ucp_config_read(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, api.ucp_config_release);
  const auto prefer = [&](const char* name, const std::string& value) {
    if (!environment(cat("UCX_", name).c_str()).empty()) return;
    check(api.ucp_config_modify(config.get(), name, value.c_str()), "take a setting");
  };
  const std::string devices = devices_beside(interface);
  prefer("NET_DEVICES", devices);
  // UCX's shared memory can't report a peer's failure, and only host memory comes here.
  prefer("TLS", "^sm,self,cuda,rocm");
  prefer("KEEPALIVE_INTERVAL", "inf");
  // A rendezvous saves RDMA a copy. Over TCP it saves none, and costs a round trip.
  if (devices == interface) prefer("RNDV_THRESH", "inf");

  // Releases differ in whether a transport's setting takes its prefix, and in which ones they have.
  const auto prefer_for_tcp = [&](const char* name, const char* value) {
    if (!environment(cat("UCX_TCP_", name).c_str()).empty()) return;
    api.ucp_config_modify(config.get(), name, value);
    api.ucp_config_modify(config.get(), cat("TCP_", name).c_str(), value);
  };
  // Each system call moves half of a large chunk and its header. The default of 8 KiB is for
  // latency.
  prefer_for_tcp("TX_SEG_SIZE", "260k");
  prefer_for_tcp("RX_SEG_SIZE", "260k");
  // The kernel's own tuning starts too small for a chunk. Where it would cap a fixed size below
  // what that tuning reaches, the tuning is the better choice.
  if (socket_buffers_may_reach(kSocketBufferBytes)) {
    prefer_for_tcp("SNDBUF", std::to_string(kSocketBufferBytes).c_str());
    prefer_for_tcp("RCVBUF", std::to_string(kSocketBufferBytes).c_str());
  }
  // A blocking connect to a machine that has gone would outlast every deadline.
  prefer_for_tcp("CONN_NB", "y");
  prefer_for_tcp("BRIDGE_ENABLE", "y");

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check(api.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config.get(), &context),
        cat("start on ", interface).c_str());
  return context;
}

ucp_worker_h make_worker(ucp_context_h context) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(library().ucp_worker_create(context, &params, &worker), "make a worker");
  return worker;
}

// A transfer's handle is UCX's request, or its status if it ended at once.
ucs_status_ptr_t request_of(const net::Transfer& transfer) {
  return reinterpret_cast<ucs_status_ptr_t>(transfer.handle);  // NOLINT(performance-no-int-to-ptr)
}

class UcxWire final : public net::Wire {
 public:
  explicit UcxWire(const net::WireOptions& options)
      : rank_(options.self.rank),
        context_(make_context(options.interface.name), api_.ucp_cleanup),
        worker_(make_worker(context_.get()), api_.ucp_worker_destroy) {
    ucp_worker_attr_t attributes{};
    attributes.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
    check(api_.ucp_worker_query(worker_.get(), &attributes), "describe its worker");
    if (attributes.thread_mode == UCS_THREAD_MODE_SINGLE) {
      fail(SW_ERROR_UNAVAILABLE, "this UCX serves only one thread; build it with --enable-mt");
    }
    check(api_.ucp_worker_get_efd(worker_.get(), &events_), "give a descriptor to sleep on");
    log_info("rank ", rank_, " uses UCX ", api_.ucp_get_version_string(), " on ",
             options.interface.name, " (", options.interface.address, ")");
  }

  [[nodiscard]] const char* name() const override { return "ucx"; }

  [[nodiscard]] std::string address() const override {
    ucp_worker_attr_t attributes{};
    attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
    attributes.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
    check(api_.ucp_worker_query(worker_.get(), &attributes), "give its address");
    std::string bytes(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
    api_.ucp_worker_release_address(worker_.get(), attributes.address);
    return bytes;
  }

  void start(std::vector<std::string> addresses) override {
    for (std::string& address : addresses) peers_.push_back({std::move(address)});
  }

  void send(net::Transfer& transfer, const void* data, std::size_t bytes) override {
    Peer& target = peers_[transfer.peer];
    ucp_ep_h endpoint = endpoint_of(target);
    const ucp_request_param_t params{};
    const auto post = bytes < net::kPacedBytes ? api_.ucp_tag_send_nbx : api_.ucp_tag_send_sync_nbx;
    transfer.handle = reinterpret_cast<std::uintptr_t>(
        target.status != UCS_OK
            ? UCS_STATUS_PTR(target.status)  // NOLINT(performance-no-int-to-ptr)
            : post(endpoint, data, bytes, tag_of(rank_, transfer.phase), &params));
  }

  void receive(net::Transfer& transfer, void* data, std::size_t bytes) override {
    const ucp_request_param_t params{};
    transfer.handle = reinterpret_cast<std::uintptr_t>(api_.ucp_tag_recv_nbx(
        worker_.get(), data, bytes, tag_of(transfer.peer, transfer.phase), kWholeTag, &params));
  }

  bool retire(const net::Transfer& transfer) override {
    if (status_of(request_of(transfer)) != UCS_OK) return false;
    if (transfer.handle != 0) api_.ucp_request_free(request_of(transfer));
    return true;
  }

  [[nodiscard]] std::string fault_of(const net::Transfer& transfer) const override {
    ucs_status_t status = status_of(request_of(transfer));
    if (status == UCS_INPROGRESS) status = peers_[transfer.peer].status;
    return status == UCS_OK ? "" : cat("UCX: ", api_.ucs_status_string(status));
  }

  bool progress() override { return api_.ucp_worker_progress(worker_.get()) != 0; }
  bool arm() override { return api_.ucp_worker_arm(worker_.get()) == UCS_OK; }
  [[nodiscard]] int events() const override { return events_; }

  void flush(double seconds) override {
    const ucp_request_param_t params{};
    awaited_.push_back(api_.ucp_worker_flush_nbx(worker_.get(), &params));
    await(seconds);
  }

  void close(std::span<const net::Transfer> unfinished) noexcept override {
    for (const net::Transfer& transfer : unfinished) {
      awaited_.push_back(request_of(transfer));
      if (transfer.receiving && status_of(awaited_.back()) == UCS_INPROGRESS) {
        api_.ucp_request_cancel(worker_.get(), awaited_.back());
      }
    }
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    for (const Peer& peer : peers_) {
      if (peer.endpoint != nullptr)
        awaited_.push_back(api_.ucp_ep_close_nbx(peer.endpoint, &params));
    }
    // A receive that has been matched can't be cancelled. Destroying the worker ends those too.
    await(kCloseSeconds);
    for (ucs_status_ptr_t request : awaited_) {
      if (UCS_PTR_IS_PTR(request)) api_.ucp_request_free(request);
    }
    worker_.reset();
    context_.reset();
  }

  [[nodiscard]] int connections() const override { return connections_; }

 private:
  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };

  ucp_ep_h endpoint_of(Peer& peer) {
    if (peer.endpoint != nullptr || peer.status != UCS_OK) return peer.endpoint;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(peer.address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.arg = &peer;
    params.err_handler.cb = [](void* broken, ucp_ep_h, ucs_status_t status) {
      static_cast<Peer*>(broken)->status = status;
    };
    const ucs_status_t status = api_.ucp_ep_create(worker_.get(), &params, &peer.endpoint);
    if (status == UCS_OK) {
      ++connections_;
    } else {
      peer = {.address = {}, .status = status};
    }
    return peer.endpoint;
  }

  [[nodiscard]] ucs_status_t status_of(ucs_status_ptr_t request) const {
    return UCS_PTR_IS_PTR(request) ? api_.ucp_request_check_status(request)
                                   : UCS_PTR_STATUS(request);
  }

  // Makes progress until no awaited request is under way, whether or not they succeed.
  void await(double seconds) {
    const auto under_way = [&](void* request) { return status_of(request) == UCS_INPROGRESS; };
    for (const Deadline deadline(seconds); !deadline.expired();) {
      const bool moved = api_.ucp_worker_progress(worker_.get()) != 0;
      if (std::ranges::none_of(awaited_, under_way)) return;
      if (moved || !arm()) continue;
      pollfd interest{events_, POLLIN, 0};
      poll(&interest, 1, static_cast<int>(kPollInterval.count()));
    }
    log_debug("UCX left transfers unfinished after ", seconds, " s");
  }

  const Library& api_ = library();
  int rank_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_;
  int events_ = -1;  // The worker's own descriptor.
  std::vector<Peer> peers_;
  std::vector<ucs_status_ptr_t> awaited_;  // By flush() and close().
  std::atomic<int> connections_{0};
};

}  // namespace
}  // namespace sw::ucx

namespace sw::net {

std::unique_ptr<Wire> make_ucx_wire(const WireOptions& options) {
  return std::make_unique<ucx::UcxWire>(options);
}

}  // namespace sw::net
