#include "comm/transports/net/wire.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <deque>

#include "base/log.hpp"
#include "comm/transports/ucx/context.hpp"
#include "comm/transports/ucx/log.hpp"

namespace sw::ucx {
namespace {

constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};
constexpr std::size_t kStartDescriptors = 12;
constexpr double kCloseSeconds = 0.25;
constexpr const char* kRdmaAdvice =
    "; if some RDMA ports can't reach each other, name those that can in UCX_NET_DEVICES, or set "
    "SHARDWIRE_TRANSPORT=tcp";
constexpr ucp_tag_t kAnswerBit = ucp_tag_t{1} << 40U;

ucp_tag_t tag_of(int sender, net::Phase phase) {
  return static_cast<ucp_tag_t>(phase) << 32U | static_cast<ucp_tag_t>(sender);
}

[[noreturn]] void fail_for_descriptors(int rank, const std::string& how_many = {}) {
  fail(SW_ERROR_SYSTEM, "rank ", rank, " has too few file descriptors left for UCX", how_many,
       "; raise `ulimit -n`");
}

// It opens none to find out, since that could starve another thread.
void require_descriptors(int rank, std::size_t count) {
  std::size_t unused = 0;
  for (int number = getdtablesize() - 1; number >= 0 && unused < count; --number) {
    if (fcntl(number, F_GETFD) < 0) ++unused;
  }
  if (unused < count) fail_for_descriptors(rank, cat(", which may need ", count - unused, " more"));
}

ucp_worker_h make_worker(ucp_context_h context) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(library().ucp_worker_create(context, &params, &worker), "make a worker");
  return worker;
}

// A paced message is answered with an empty one. UCX's synchronous send would do that too, but it
// makes the two ends swap control messages first, and UCX 1.13 aborts if a peer dies just then.
class UcxWire final : public net::Wire {
 public:
  explicit UcxWire(const net::WireOptions& options)
      : rank_(options.self.rank),
        context_(options),
        worker_(make_worker(context_.handle.get()), api_.ucp_worker_destroy) {
    ucp_worker_attr_t attributes{};
    attributes.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE;
    check(api_.ucp_worker_query(worker_.get(), &attributes), "describe its worker");
    if (attributes.thread_mode == UCS_THREAD_MODE_SINGLE) {
      fail(SW_ERROR_UNAVAILABLE, "this UCX serves only one thread; build it with --enable-mt");
    }
    check(api_.ucp_worker_get_efd(worker_.get(), &events_), "give a descriptor to sleep on");
    log_info("rank ", rank_, " uses UCX ", api_.ucp_get_version_string(), " on ", context_.devices);
    forget_log();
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
    const QuietScope quiet;
    Operation& operation = begin(transfer);
    if (bytes >= net::kPacedBytes) {
      const ucp_request_param_t params{};
      operation.answer = api_.ucp_tag_recv_nbx(worker_.get(), nullptr, 0,
                                               tag_of(transfer.peer, transfer.phase) | kAnswerBit,
                                               kWholeTag, &params);
    }
    operation.data = post(transfer.peer, tag_of(rank_, transfer.phase), data, bytes);
  }

  void receive(net::Transfer& transfer, void* data, std::size_t bytes) override {
    const QuietScope quiet;
    Operation& operation = begin(transfer);
    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    params.user_data = &operation;
    params.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t* info, void* user) {
      if (status != UCS_OK || info->length < net::kPacedBytes) return;
      auto* received = static_cast<Operation*>(user);
      received->wire->unanswered_.push_back(received);
    };
    operation.data = api_.ucp_tag_recv_nbx(
        worker_.get(), data, bytes, tag_of(transfer.peer, transfer.phase), kWholeTag, &params);
    answer();
  }

  bool retire(const net::Transfer& transfer) override {
    Operation& operation = operations_[transfer.handle];
    if (status_of(operation) != UCS_OK) return false;
    release(operation);
    spare_.push_back(transfer.handle);
    return true;
  }

  [[nodiscard]] std::string fault_of(const net::Transfer& transfer) const override {
    ucs_status_t status = status_of(operations_[transfer.handle]);
    if (status == UCS_INPROGRESS) status = peers_[transfer.peer].status;
    if (status == UCS_OK) return {};
    return cat("UCX on ", context_.devices, ": ", api_.ucs_status_string(status), logged_lines(),
               context_.rdma ? kRdmaAdvice : "");
  }

  bool progress() override {
    // UCX's own thread accepts connections, and tells only its log when it can't.
    if (descriptor_shortages() != shortages_at_start_) fail_for_descriptors(rank_);
    const QuietScope quiet;
    const bool moved = api_.ucp_worker_progress(worker_.get()) != 0;
    answer();
    return moved;
  }

  bool arm() override { return api_.ucp_worker_arm(worker_.get()) == UCS_OK; }
  [[nodiscard]] int events() const override { return events_; }

  void flush(double seconds) override {
    const QuietScope quiet;
    const ucp_request_param_t params{};
    Operation& flushing = operations_.emplace_back(Operation{this, {rank_, {}, false}});
    flushing.data = api_.ucp_worker_flush_nbx(worker_.get(), &params);
    await(seconds);
  }

  void close(std::span<const net::Transfer> unfinished) noexcept override {
    const QuietScope quiet;
    for (const net::Transfer& transfer : unfinished) {
      const Operation& operation = operations_[transfer.handle];
      ucs_status_ptr_t receiving = transfer.receiving ? operation.data : operation.answer;
      if (status_of(receiving) == UCS_INPROGRESS) api_.ucp_request_cancel(worker_.get(), receiving);
    }
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    for (const Peer& peer : peers_) {
      if (peer.endpoint == nullptr) continue;
      Operation& closing = operations_.emplace_back(Operation{this, {rank_, {}, false}});
      closing.data = api_.ucp_ep_close_nbx(peer.endpoint, &params);
    }
    // A receive that has been matched can't be cancelled. Destroying the worker ends those too.
    await(kCloseSeconds);
    for (Operation& operation : operations_) release(operation);
    worker_.reset();
    context_.handle.reset();
  }

  [[nodiscard]] int connections() const override { return connections_; }

 private:
  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };

  // Each request may instead be the status with which it ended at once.
  struct Operation {
    UcxWire* wire;
    net::Transfer transfer;
    ucs_status_ptr_t data = nullptr;
    ucs_status_ptr_t answer = nullptr;
  };

  Operation& begin(net::Transfer& transfer) {
    if (spare_.empty()) {
      spare_.push_back(operations_.size());
      operations_.emplace_back();
      unanswered_.reserve(std::bit_ceil(operations_.size()));  // A callback must not throw.
    }
    transfer.handle = spare_.back();
    spare_.pop_back();
    return operations_[transfer.handle] = {this, transfer};
  }

  void release(Operation& operation) const {
    for (ucs_status_ptr_t* request : {&operation.data, &operation.answer}) {
      if (UCS_PTR_IS_PTR(*request)) api_.ucp_request_free(*request);
      *request = nullptr;
    }
  }

  ucs_status_ptr_t post(int rank, ucp_tag_t tag, const void* data, std::size_t bytes) {
    Peer& peer = peers_[rank];
    ucp_ep_h endpoint = endpoint_of(peer);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (peer.status != UCS_OK) return UCS_STATUS_PTR(peer.status);
    const ucp_request_param_t params{};
    return api_.ucp_tag_send_nbx(endpoint, data, bytes, tag, &params);
  }

  void answer() {
    while (!unanswered_.empty()) {
      Operation& received = *unanswered_.back();
      unanswered_.pop_back();
      const net::Transfer& transfer = received.transfer;
      received.answer = post(transfer.peer, tag_of(rank_, transfer.phase) | kAnswerBit, nullptr, 0);
    }
  }

  ucp_ep_h endpoint_of(Peer& peer) {
    if (peer.endpoint != nullptr || peer.status != UCS_OK) return peer.endpoint;
    // UCX may abort once it can't accept a connection, and over TCP it has two for each peer at
    // first.
    if (connections_ == 0 && !context_.rdma) require_descriptors(rank_, 2 * peers_.size());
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
      if (tells_of_descriptors(logged_lines())) fail_for_descriptors(rank_);
    }
    return peer.endpoint;
  }

  [[nodiscard]] ucs_status_t status_of(ucs_status_ptr_t request) const {
    return UCS_PTR_IS_PTR(request) ? api_.ucp_request_check_status(request)
                                   : UCS_PTR_STATUS(request);
  }

  [[nodiscard]] ucs_status_t status_of(const Operation& operation) const {
    const ucs_status_t status = status_of(operation.data);
    return status == UCS_OK ? status_of(operation.answer) : status;
  }

  // Makes progress until no operation is under way, whether or not they succeed.
  void await(double seconds) {
    const auto under_way = [&](const Operation& operation) {
      return status_of(operation) == UCS_INPROGRESS;
    };
    for (const Deadline deadline(seconds); !deadline.expired();) {
      const bool moved = api_.ucp_worker_progress(worker_.get()) != 0;
      if (std::ranges::none_of(operations_, under_way)) return;
      if (moved || !arm()) continue;
      pollfd interest{events_, POLLIN, 0};
      poll(&interest, 1, static_cast<int>(kPollInterval.count()));
    }
    log_debug("UCX left transfers unfinished after ", seconds, " s");
  }

  const Library& api_ = library();
  int rank_;
  Context context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_;
  int events_ = -1;  // The worker's own descriptor.
  std::vector<Peer> peers_;
  std::deque<Operation> operations_;  // By the transfers' handles.
  std::vector<std::size_t> spare_;    // The handles that are free.
  std::vector<Operation*> unanswered_;
  const std::uint64_t shortages_at_start_ = descriptor_shortages();
  std::atomic<int> connections_{0};
};

}  // namespace
}  // namespace sw::ucx

namespace sw::net {

std::unique_ptr<Wire> make_ucx_wire(const WireOptions& options) {
  // With too few, UCX only says that it finds no devices. Faster ranks may connect at once.
  const auto size = static_cast<std::size_t>(options.self.size);
  ucx::require_descriptors(options.self.rank, ucx::kStartDescriptors + std::bit_width(size));
  const ucx::QuietScope quiet;
  ucx::forget_log();
  return std::make_unique<ucx::UcxWire>(options);
}

}  // namespace sw::net
