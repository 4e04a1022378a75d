// NCCL moves the data. It only ever sums: its average rounds 1/W to the element type, and before
// 2.29.7 it can skip elements when there is one rank. Our kernels divide afterwards.
#include <algorithm>
#include <atomic>
#include <optional>

#include "base/log.hpp"
#include "comm/calls/lowering.hpp"
#include "comm/transports/nccl/watchdog.hpp"
#include "comm/transports/transport.hpp"
#include "device/cuda/cuda_device.hpp"
#include "device/cuda/memory_pool.hpp"
#include "kernels/cuda/kernels.hpp"

namespace sw {
namespace nccl {
namespace {

ncclRedOp_t without_avg(ReduceOp op) {
  if (op == ReduceOp::min) return ncclMin;
  return op == ReduceOp::max ? ncclMax : ncclSum;
}

// A gradient reduce-scatter may overwrite `send`, hence the cast.
void* element(const void* array, std::size_t index, DType type) {
  return static_cast<std::byte*>(const_cast<void*>(array)) + index * size_of(type);
}

class NcclTransport final : public DeviceTransport {
 public:
  NcclTransport(const TransportContext& context, Bootstrap& bootstrap, HostTransport& host,
                void* borrowed)
      : health_(context.health),
        host_(host),
        device_(context.device),
        gpu_(cuda::gpu_of(device_)),
        rank_(health_.roster().rank),
        size_(health_.roster().size()),
        in_flight_(std::make_shared<InFlightCalls>(gpu_)) {
    // No rank may enter NCCL's start unless all will: it would wait there for the timeout.
    agree_on(bootstrap, size_, [&] {
      nccl_ = &Library::open();
      session_ = std::make_shared<Session>(*nccl_, gpu_, health_.limits().timeout);
      if (borrowed != nullptr) session_->borrow(static_cast<ncclComm_t>(borrowed), rank_, size_);
      registers_ = context.settings.nccl_register && nccl_->mem_alloc != nullptr;
      tokens_ = cuda::pool_of(device_).allocate(static_cast<std::size_t>(size_));
    });
    require_same_registration(gather_values(bootstrap, size_, registers_ ? 1 : 0));
    ncclUniqueId id{};
    if (borrowed == nullptr) {
      agree_on(bootstrap, size_, [&] { id = make_id(); });
      id = gather_values(bootstrap, size_, id).front();
    }

    cuda::reclaimer::watch(in_flight_);
    watchdog_.emplace(health_, host, *gpu_, *session_, *in_flight_);
    try {
      if (borrowed == nullptr) {
        track(Signature{}, nullptr, [&] { session_->join(id, rank_, size_, check_); });
      }
      // Trial calls make a broken network an error of creation. They also connect the ranks, so
      // later small calls don't wait for that.
      run_trial_calls({in_place(CollectiveKind::all_gather, DType::uint8, 1, tokens_),
                       in_place(CollectiveKind::reduce_scatter, DType::uint8, 1, tokens_),
                       in_place(CollectiveKind::broadcast, DType::uint8, 1, tokens_), Collective{}},
                      tokens_);
      // A barrier, so that what a quick rank does next can't fail a slow rank's creation.
      gather_values(bootstrap, size_, 0);
    } catch (...) {
      host.probe();
      health_.poison(current_error());
      health_.check();
    }
    log_info("NCCL ", nccl_->version_text(), " on GPU ", gpu_->index(), " (", gpu_->pci_bus_id(),
             "), buffer registration ", registers_ ? "on" : "off");
  }

  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override {
    watchdog_.reset();
    session_->close();
  }

  [[nodiscard]] const char* name() const override { return "nccl"; }

  void drain() noexcept override { watchdog_.reset(); }
  [[nodiscard]] bool keeps_borrowed() const override { return session_->revoking(); }

  void enqueue(const Call& call, Stream& stream) override {
    if (call.group.empty()) return;
    cuda::reclaimer::collect();
    if (Event* previous = in_flight_->latest()) stream.wait(*previous);
    cudaStream_t native = cuda::CudaStream::native(stream);
    track(call.signature, &stream, [&] {
      session_->launch([&](ncclComm_t comm) { return add_all(call.group, comm, native); }, check_);
      for (const Collective& collective : call.group) finish(collective, stream);
    });
  }

  void enqueue(std::span<const Message>, const Signature&, Stream&) override {
    fail(SW_ERROR_UNAVAILABLE, "the NCCL transport has no sends and receives");
  }

  // NCCL picks an algorithm by a call's kind, type and size. At the first use of each it connects
  // the ranks, which waits for them and takes device memory.
  void warm_up(const Workload& workload, const Buffer& scratch) override {
    std::vector<Collective> calls;
    for (std::size_t count = workload.least; count < workload.most; count *= 2) {
      calls.push_back(in_place(workload.kind, workload.type, count, scratch));
    }
    calls.push_back(in_place(workload.kind, workload.type, workload.most, scratch));
    run_trial_calls(calls, scratch);
  }

  Buffer allocate_scratch(std::size_t bytes) override {
    return cuda::pool_of(device_).allocate_whole(bytes);
  }

  Buffer allocate(std::size_t bytes) override {
    if (!registers_ || bytes == 0) return device_.allocate(bytes, Tier::device);
    Buffer memory = session_->allocate_registered(bytes);
    if (memory.data() == nullptr) cuda::pool_of(device_).fail_to_allocate(bytes);
    ++registered_buffers_;
    return cuda::counted(std::move(memory), device_.ledger());
  }

  [[nodiscard]] Counters counters() const override {
    return {counter("nccl_version", nccl_->version),
            counter("registered_buffers", registered_buffers_.load())};
  }

 private:
  static void require_same_registration(const std::vector<int>& registers) {
    const auto other = std::ranges::find(registers, 1 - registers.front());
    if (other == registers.end()) return;
    fail(SW_ERROR_MISMATCH, "only one of ranks 0 and ", other - registers.begin(),
         " registers buffers; set SHARDWIRE_NCCL_REGISTER alike on all");
  }

  [[nodiscard]] ncclUniqueId make_id() const {
    ncclUniqueId id{};
    if (rank_ != 0) return id;
    const cuda::Gpu::Scope scope(*gpu_);
    if (const ncclResult_t result = nccl_->get_unique_id(&id); result != ncclSuccess) {
      fail(SW_ERROR_DEVICE, "NCCL failed to open its rendezvous: ", nccl_->get_error_string(result),
           "; NCCL_SOCKET_IFNAME chooses its interface");
    }
    return id;
  }

  [[nodiscard]] Collective in_place(CollectiveKind kind, DType type, std::size_t count,
                                    const Buffer& memory) const {
    Collective call{
        .kind = kind, .send = memory.data(), .recv = memory.data(), .count = count, .type = type};
    void* mine = element(memory.data(), static_cast<std::size_t>(rank_) * count, type);
    if (kind == CollectiveKind::all_gather) call.send = mine;
    if (kind == CollectiveKind::reduce_scatter) call.recv = mine;
    return call;
  }

  // Runs calls on `memory` one by one, and waits for them. The host channel doesn't see them.
  void run_trial_calls(const std::vector<Collective>& calls, const Buffer& memory) {
    std::unique_ptr<Stream> stream;
    try {
      stream = device_.create_stream("start");
      device_.zero(memory.data(), memory.size(), *stream);
      for (const Collective& call : calls) enqueue({Signature{}, {&call, 1}}, *stream);
      while (!in_flight_->latest()->wait_for(0.01)) health_.check();
    } catch (...) {
      host_.probe();                    // A peer's death is only a network error to NCCL.
      health_.poison(current_error());  // Poison aborts NCCL, so the stream drains.
    }
    health_.check();
  }

  template <class Launch>
  void track(const Signature& call, Stream* stream, const Launch& launch) {
    in_flight_->begin(call);
    try {
      launch();
      in_flight_->launched(stream);
    } catch (...) {
      in_flight_->launched(nullptr);
      throw;
    }
  }

  ncclResult_t add_all(std::span<const Collective> group, ncclComm_t comm, cudaStream_t stream) {
    for (const Collective& collective : group) {
      const ncclResult_t result = collective.send_starts.empty() && collective.recv_starts.empty()
                                      ? add(collective, comm, stream)
                                      : add_uneven(collective, comm, stream);
      if (failed(result)) return result;
    }
    return ncclSuccess;
  }

  ncclResult_t add(const Collective& c, ncclComm_t comm, cudaStream_t stream) const {
    const ncclDataType_t type = to_nccl(c.type);
    if (c.kind != CollectiveKind::barrier && c.count == 0) return ncclSuccess;
    switch (c.kind) {
      case CollectiveKind::all_gather:
        return nccl_->all_gather(c.send, c.recv, c.count, type, comm, stream);
      case CollectiveKind::reduce_scatter:
        return nccl_->reduce_scatter(c.send, sums_of(c), c.count, type, without_avg(c.op), comm,
                                     stream);
      case CollectiveKind::all_reduce:
        return nccl_->all_reduce(c.send, c.recv, c.count, type, without_avg(c.op), comm, stream);
      case CollectiveKind::broadcast:
        return nccl_->broadcast(rank_ == c.root ? c.send : c.recv, c.recv, c.count, type, c.root,
                                comm, stream);
      case CollectiveKind::barrier:
        break;
      default:
        return ncclInvalidUsage;
    }
    return nccl_->all_reduce(tokens_.data(), tokens_.data(), 1, ncclUint8, ncclSum, comm, stream);
  }

  // NCCL has equal counts only, so each rank's part is a broadcast from it or a reduction to it.
  ncclResult_t add_uneven(const Collective& c, ncclComm_t comm, cudaStream_t stream) const {
    const ncclDataType_t type = to_nccl(c.type);
    ncclResult_t result = ncclSuccess;
    std::size_t offset = 0;
    for (int owner = 0; owner < size_ && !failed(result); ++owner) {
      const std::size_t count = c.kind == CollectiveKind::all_gather
                                    ? lower(c, rank_, size_).takes(owner).count
                                    : lower(c, rank_, size_).gives(owner).count;
      if (count == 0) continue;
      if (c.kind == CollectiveKind::all_gather) {
        void* part = element(c.recv, offset, c.type);
        result = nccl_->broadcast(owner == rank_ ? c.send : part, part, count, type, owner, comm,
                                  stream);
      } else {
        result = nccl_->reduce(element(c.send, offset, c.type), owner == rank_ ? c.recv : nullptr,
                               count, type, without_avg(c.op), owner, comm, stream);
      }
      offset += count;
    }
    return result;
  }

  // Where NCCL leaves this rank's sums.
  [[nodiscard]] void* sums_of(const Collective& c) const {
    return c.widen ? element(c.send, c.count * rank_, c.type) : c.recv;
  }

  void finish(const Collective& c, Stream& stream) {
    if (c.kind != CollectiveKind::reduce_scatter && c.kind != CollectiveKind::all_reduce) return;
    const int divisor = c.op == ReduceOp::avg ? size_ : 1;
    if (!c.widen && divisor == 1) return;
    const std::size_t count = lower(c, rank_, size_).result_count();
    if (c.type == DType::float64) {
      const cuda::Gpu::Scope scope(*gpu_);
      return gpu_->check(cuda::divide(static_cast<double*>(c.recv), count, divisor,
                                      cuda::CudaStream::native(stream)),
                         "launching a division");
    }
    device_.convert({.source = sums_of(c),
                     .source_type = c.type,
                     .destination = c.recv,
                     .destination_type = c.widen ? DType::float32 : c.type,
                     .count = count,
                     .add = c.add,
                     .divisor = static_cast<float>(divisor)},
                    stream);
  }

  Health& health_;
  HostTransport& host_;
  Device& device_;
  std::shared_ptr<cuda::Gpu> gpu_;
  int rank_;
  int size_;
  const Session::Check check_ = [this] { health_.check(); };

  // Frees what the members below have left with the reclaimer. It is declared before them, so that
  // it is destroyed after them.
  struct CollectAtEnd {
    ~CollectAtEnd() { cuda::reclaimer::collect(); }
  } collect_at_end_;

  const Library* nccl_ = nullptr;
  bool registers_ = false;
  std::atomic<std::size_t> registered_buffers_{0};
  Buffer tokens_;  // A byte for each rank, for calls that move no data.
  std::shared_ptr<Session> session_;
  std::shared_ptr<InFlightCalls> in_flight_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace
}  // namespace nccl

std::unique_ptr<DeviceTransport> make_nccl_transport(const TransportContext& context,
                                                     Bootstrap& bootstrap, HostTransport& host,
                                                     void* borrowed) {
  return std::make_unique<nccl::NcclTransport>(context, bootstrap, host, borrowed);
}

}  // namespace sw
