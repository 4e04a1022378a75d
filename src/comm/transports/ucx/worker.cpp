#include "comm/transports/ucx/worker.hpp"

#include <glob.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/thread.hpp"
#include "comm/meeting/bootstrap.hpp"

namespace sw::ucx {
namespace {

constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};
constexpr std::size_t kSocketBufferBytes = std::size_t{4} << 20;
constexpr double kCloseSeconds = 0.25;
constexpr std::chrono::milliseconds kProgressPause{10};
constexpr std::chrono::milliseconds kProgressSleep{1000};

ucp_tag_t tag_of(int sender, Phase phase) {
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

}  // namespace

Worker::Worker(int rank, const std::string& interface)
    : rank_(rank),
      context_(make_context(interface), api_.ucp_cleanup),
      worker_(make_worker(context_.get()), api_.ucp_worker_destroy) {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
  check(api_.ucp_worker_query(worker_.get(), &attributes), "describe its worker");
  if (attributes.thread_mode == UCS_THREAD_MODE_SINGLE) {
    fail(SW_ERROR_UNAVAILABLE, "this UCX serves only one thread; build it with --enable-mt");
  }
  check(api_.ucp_worker_get_efd(worker_.get(), &events_), "give a descriptor to sleep on");
}

std::string Worker::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
  attributes.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
  check(api_.ucp_worker_query(worker_.get(), &attributes), "give its address");
  std::string bytes(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  api_.ucp_worker_release_address(worker_.get(), attributes.address);
  return bytes;
}

void Worker::start(std::vector<std::string> addresses) {
  for (std::string& address : addresses) peers_.push_back({std::move(address)});
  progress_thread_ = start_thread("sw-ucx", [this] { progress_between_calls(); });
}

ucp_ep_h Worker::endpoint_of(Peer& peer) {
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

ucs_status_t Worker::status_of(const Request& transfer) const {
  return UCS_PTR_IS_PTR(transfer.request) ? api_.ucp_request_check_status(transfer.request)
                                          : UCS_PTR_STATUS(transfer.request);
}

bool Worker::progress() {
  if (api_.ucp_worker_progress(worker_.get()) == 0) return false;
  wake_sleepers();
  return true;
}

void Worker::wake_sleepers() const {
  for (const net::Wakeup& sleeper : sleepers_) sleeper.signal();
}

void Worker::sleep(std::unique_lock<std::mutex>& lock) {
  if (api_.ucp_worker_arm(worker_.get()) != UCS_OK) return;
  if (spare_wakeups_.empty()) spare_wakeups_.emplace_back();
  const auto wakeup = spare_wakeups_.begin();
  sleepers_.splice(sleepers_.end(), spare_wakeups_, wakeup);
  std::array<pollfd, 2> interests{wakeup->interest(), pollfd{events_, POLLIN, 0}};
  lock.unlock();
  poll(interests.data(), interests.size(), static_cast<int>(kPollInterval.count()));
  if (interests[0].revents != 0) wakeup->clear();
  lock.lock();
  spare_wakeups_.splice(spare_wakeups_.end(), sleepers_, wakeup);
}

// Makes progress until no transfer is under way, whether or not they succeed.
void Worker::wait_for_transfers(double seconds) {
  const Deadline deadline(seconds);
  const auto under_way = [&](const Request& entry) { return status_of(entry) == UCS_INPROGRESS; };
  const auto busy = [&](const auto& queue) { return std::ranges::any_of(queue, under_way); };
  while (!deadline.expired()) {
    const bool moved = progress();
    if (std::ranges::none_of(queues_, busy)) return;
    if (moved || api_.ucp_worker_arm(worker_.get()) != UCS_OK) continue;
    pollfd interest{events_, POLLIN, 0};
    poll(&interest, 1, static_cast<int>(kPollInterval.count()));
  }
  log_debug("UCX left transfers unfinished after ", seconds, " s");
}

void Worker::flush(double seconds) {
  if (!worker_) return;
  const ucp_request_param_t params{};
  queues_.push_back({{api_.ucp_worker_flush_nbx(worker_.get(), &params), rank_, false}});
  wait_for_transfers(seconds);
}

void Worker::close() noexcept {
  if (!worker_) return;
  closing_.signal();
  if (progress_thread_.joinable()) progress_thread_.join();

  std::deque<Request> all;
  for (std::deque<Request>& queue : queues_) {
    all.insert(all.end(), queue.begin(), queue.end());
    queue.clear();
  }
  for (const Request& transfer : all) {
    if (transfer.receiving && status_of(transfer) == UCS_INPROGRESS) {
      api_.ucp_request_cancel(worker_.get(), transfer.request);
    }
  }
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (const Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    all.push_back({api_.ucp_ep_close_nbx(peer.endpoint, &params), rank_, false});
  }
  // A receive that has been matched can't be cancelled. Destroying the worker ends those too.
  queues_.push_back(std::move(all));
  wait_for_transfers(kCloseSeconds);
  for (const Request& transfer : queues_.back()) {
    if (UCS_PTR_IS_PTR(transfer.request)) api_.ucp_request_free(transfer.request);
  }
  queues_.pop_back();
  worker_.reset();
  context_.reset();
}

// A send that is done for this rank may still have bytes queued in UCX, and peers need answers in
// order to connect and to flush. This thread sees to both between calls. Its pauses keep it from
// competing for the events of a call that is running.
void Worker::progress_between_calls() {
  std::array<pollfd, 2> interests{closing_.interest(), pollfd{events_, POLLIN, 0}};
  while (interests[0].revents == 0) {
    bool armed = false;
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && sleepers_.empty()) {
      while (progress()) {
      }
      armed = api_.ucp_worker_arm(worker_.get()) == UCS_OK;
    }
    if (armed) poll(interests.data(), 2, static_cast<int>(kProgressSleep.count()));
    poll(interests.data(), 1, static_cast<int>(kProgressPause.count()));
  }
}

void Transfers::send(int peer, Phase phase, const void* data, std::size_t bytes) {
  if (bytes == 0) return;
  const Library& api = worker_.api_;
  Worker::Peer& target = worker_.peers_[peer];
  ucp_ep_h endpoint = worker_.endpoint_of(target);
  const ucp_request_param_t params{};
  const auto start = bytes < kPacedBytes ? api.ucp_tag_send_nbx : api.ucp_tag_send_sync_nbx;
  Worker::Request& transfer = pending_->emplace_back(Worker::Request{nullptr, peer, false});
  transfer.request = target.status != UCS_OK
                         ? UCS_STATUS_PTR(target.status)  // NOLINT(performance-no-int-to-ptr)
                         : start(endpoint, data, bytes, tag_of(worker_.rank_, phase), &params);
}

void Transfers::receive(int peer, Phase phase, void* data, std::size_t bytes) {
  if (bytes == 0) return;
  const ucp_request_param_t params{};
  Worker::Request& transfer = pending_->emplace_back(Worker::Request{nullptr, peer, true});
  transfer.request = worker_.api_.ucp_tag_recv_nbx(worker_.worker_.get(), data, bytes,
                                                   tag_of(peer, phase), kWholeTag, &params);
}

Ticket Transfers::finished() {
  for (; !pending_->empty(); ++retired_) {
    const Worker::Request& first = pending_->front();
    if (worker_.status_of(first) != UCS_OK) break;
    if (first.request != nullptr) worker_.api_.ucp_request_free(first.request);
    pending_->pop_front();
  }
  return retired_;
}

std::optional<Transfers::Break> Transfers::find_break() const {
  for (const Worker::Request& transfer : *pending_) {
    ucs_status_t status = worker_.status_of(transfer);
    if (status == UCS_INPROGRESS) status = worker_.peers_[transfer.peer].status;
    if (status != UCS_OK) return Break{transfer.peer, worker_.api_.ucs_status_string(status)};
  }
  return std::nullopt;
}

}  // namespace sw::ucx
