// NCCL moves the data between ranks. Our own copies and kernels follow it on the stream.
#include <algorithm>
#include <atomic>
#include <optional>

#include "base/log.hpp"
#include "comm/transports/nccl/operations.hpp"
#include "comm/transports/nccl/rounds.hpp"
#include "comm/transports/nccl/watchdog.hpp"
#include "comm/transports/transport.hpp"
#include "device/cuda/cuda_device.hpp"
#include "device/cuda/memory_pool.hpp"
#include "kernels/cuda/kernels.hpp"

namespace sw {
namespace nccl {
namespace {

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
      registration_ = nccl_->resolve(context.settings.nccl_register);
      session_ = std::make_shared<Session>(*nccl_, gpu_, health_.limits().timeout, registration_);
      sessions_.add(nullptr, session_);
      if (borrowed != nullptr) session_->borrow(static_cast<ncclComm_t>(borrowed), rank_, size_);
      tokens_ = cuda::pool_of(device_).allocate(static_cast<std::size_t>(size_));
    });
    require_same_registration(gather_values(bootstrap, size_, registration_));
    ncclUniqueId id{};
    if (borrowed == nullptr) {
      id = share_id(bootstrap, 0);
    }

    cuda::reclaimer::watch(in_flight_);
    watchdog_.emplace(health_, host, *gpu_, sessions_, *in_flight_);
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
             "), SHARDWIRE_NCCL_REGISTER=", name_of(registration_));
  }

  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override {
    watchdog_.reset();
    sessions_.close();
  }

  [[nodiscard]] const char* name() const override { return "nccl"; }

  void drain() noexcept override { watchdog_.reset(); }
  [[nodiscard]] bool keeps_borrowed() const override { return session_->revoking(); }

  void enqueue(const Call& call, Stream& stream) override {
    if (call.group.empty()) return;
    const Collective token = in_place(CollectiveKind::all_reduce, DType::uint8, 1, tokens_);
    std::vector<Move> moves;
    std::vector<Move> gradients;
    for (const Collective& collective : call.group) {
      const bool barrier = collective.kind == CollectiveKind::barrier;
      const Move move = lower(barrier ? token : collective, rank_, size_);
      (in_rounds(move) ? gradients : moves).push_back(move);
    }
    const std::vector<Round> rounds = plan_rounds(gradients);
    // A single rank's gradients are their own sums.
    const auto needs_nccl = [&](const Move& move) {
      return move.size > 1 || !move.collective->widen;
    };
    Session* const session = sessions_.find(call.group.front().teams.get());
    require_state(session != nullptr, "the teams of a call have not been connected");
    track(call.signature, &stream, [&] {
      if (std::ranges::any_of(moves, needs_nccl)) launch(*session, moves, stream);
      finish(moves, stream);
      for (const Round& round : rounds) run(*session, gradients.front(), round, stream);
    });
  }

  void enqueue(std::span<const Message> messages, const Signature& first, Stream& stream) override {
    Signature all = first;
    all.members = static_cast<std::uint32_t>(messages.size());
    track(all, &stream, [&] { launch(*session_, messages, stream); });
  }

  std::uint64_t unfinished_messages() override { return in_flight_->messages(); }

  void connect(const Teams& teams, Bootstrap& bootstrap) override {
    if (sessions_.find(&teams) != nullptr) return;
    const ncclUniqueId id = share_id(bootstrap, teams.ranks_of(teams.team_of(rank_)).front());
    const auto session =
        std::make_shared<Session>(*nccl_, gpu_, health_.limits().timeout, Registration::off);
    sessions_.add(&teams, session);
    wait_inside_nccl([&] { session->join(id, teams.place_of(rank_), teams.size(), check_); });
  }

  // NCCL picks an algorithm by a call's kind, type and size. At the first use of each it connects
  // the ranks, which waits for them and takes device memory.
  void warm_up(const Workload& workload, const Buffer& scratch) override {
    std::vector<Collective> calls;
    for (auto count = std::max<std::size_t>(workload.least, 1); count < workload.most; count *= 2) {
      calls.push_back(in_place(workload.kind, workload.type, count, scratch, workload.teams));
    }
    calls.push_back(in_place(workload.kind, workload.type, workload.most, scratch, workload.teams));
    run_trial_calls(calls, scratch);
  }

  Buffer allocate_scratch(std::size_t bytes) override {
    return cuda::pool_of(device_).allocate_whole(bytes);
  }

  Buffer allocate(std::size_t bytes) override {
    if (registration_ == Registration::off || bytes == 0)
      return device_.allocate(bytes, Tier::device);
    Buffer memory = session_->allocate_registered(bytes);
    if (memory.data() == nullptr) cuda::pool_of(device_).fail_to_allocate(bytes);
    ++registered_buffers_;
    return cuda::counted(std::move(memory), device_.ledger());
  }

  std::uint64_t open_windows() override { return session_->open_windows(); }

  void make_window(const Buffer& memory, std::uint64_t open) override {
    wait_inside_nccl([&] { session_->make_window(memory, open, check_); });
    ++windows_;
    // At their first use, copy engines wait for every rank and open a window of NCCL's own.
    const std::size_t count = std::min<std::size_t>(memory.size() / size_, 1);
    run_trial_calls({in_place(CollectiveKind::all_gather, DType::uint8, count, memory)}, memory);
  }

  std::string places_in_windows(std::span<const Collective> group) override {
    return session_->places_in_windows(group, rank_);
  }

  [[nodiscard]] Counters counters() const override {
    return {counter("nccl_version", nccl_->version),
            counter("registered_buffers", registered_buffers_.load()),
            counter("windows", windows_)};
  }

 private:
  static void require_same_registration(const std::vector<Registration>& all) {
    const auto other = std::ranges::find_if(all, [&](auto one) { return one != all.front(); });
    if (other == all.end()) return;
    fail(SW_ERROR_MISMATCH, "ranks register buffers differently: rank 0 has ", name_of(all.front()),
         ", rank ", other - all.begin(), " has ", name_of(*other),
         "; set SHARDWIRE_NCCL_REGISTER alike on all");
  }

  // Collective. Gives the id that the first rank of this one's team has made.
  ncclUniqueId share_id(Bootstrap& bootstrap, int first) const {
    ncclUniqueId id{};
    agree_on(bootstrap, size_, [&] {
      if (rank_ == first) id = make_id();
    });
    return gather_values(bootstrap, size_, id)[first];
  }

  [[nodiscard]] ncclUniqueId make_id() const {
    ncclUniqueId id{};
    const cuda::Gpu::Scope scope(*gpu_);
    if (const ncclResult_t result = nccl_->get_unique_id(&id); result != ncclSuccess) {
      fail(SW_ERROR_DEVICE, "NCCL failed to open its rendezvous: ", nccl_->get_error_string(result),
           "; NCCL_SOCKET_IFNAME chooses its interface");
    }
    return id;
  }

  [[nodiscard]] Collective in_place(CollectiveKind kind, DType type, std::size_t count,
                                    const Buffer& memory, const TeamsPtr& teams = {}) const {
    Collective call{.kind = kind,
                    .send = memory.data(),
                    .recv = memory.data(),
                    .count = count,
                    .type = type,
                    .teams = teams};
    void* mine = memory.data() + (teams ? teams->place_of(rank_) : rank_) * count * size_of(type);
    if (kind == CollectiveKind::all_gather) call.send = mine;
    if (kind == CollectiveKind::reduce_scatter) call.recv = mine;
    // An all-to-all has no form in place, so it takes twice the memory.
    if (kind == CollectiveKind::all_to_all) call.recv = memory.data() + memory.size() / 2;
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

  // Runs `work`, for which peers wait inside NCCL, so that its failure must fail them too.
  template <class Work>
  void wait_inside_nccl(const Work& work) {
    try {
      track(Signature{}, nullptr, work);
    } catch (...) {
      host_.probe();
      health_.poison(current_error());
    }
    health_.check();
  }

  // Puts `work` after the earlier calls, and has the watchdog watch it.
  template <class Work>
  void track(const Signature& call, Stream* stream, const Work& work) {
    if (stream != nullptr) {
      cuda::reclaimer::collect();
      if (Event* previous = in_flight_->latest()) stream->wait(*previous);
    }
    in_flight_->begin(call);
    try {
      work();
      in_flight_->launched(stream);
    } catch (...) {
      in_flight_->launched(nullptr);
      throw;
    }
  }

  // Launches moves or messages as one NCCL group.
  template <class Items>
  void launch(Session& session, const Items& items, Stream& stream) {
    const auto add_all = [&](ncclComm_t comm) {
      Operations operations(*nccl_, comm, cuda::CudaStream::native(stream));
      for (const auto& item : items) operations.add(item);
      return operations.result();
    };
    session.launch(add_all, check_);
  }

  // `move` is one of the round's.
  void run(Session& session, const Move& move, const Round& round, Stream& stream) {
    launch(session, round.messages, stream);
    const cuda::Gpu::Scope scope(*gpu_);
    gpu_->check(
        cuda::sum_pieces(round.sums, move.rank, move.size, cuda::CudaStream::native(stream)),
        "launching a sum of gradients");
  }

  // What NCCL leaves undone: this rank's piece for itself, the average's division, and widening.
  void finish(std::span<const Move> moves, Stream& stream) {
    std::vector<Conversion> conversions;
    for (const Move& move : moves) {
      const Piece own = move.takes(move.rank);
      if (own.count == 0) continue;
      if (by_messages(move) && !move.in_place()) {
        device_.copy(move.source + move.gives(move.rank).begin * move.element,
                     move.result + own.begin * move.element, own.count * move.element, stream);
      }
      const Collective& c = *move.collective;
      const int divisor = c.op == ReduceOp::avg && !averaged_by_nccl(move) ? move.size : 1;
      if (finished_by_nccl(move) || (!c.widen && divisor == 1)) continue;
      if (c.type == DType::float64) {
        const cuda::Gpu::Scope scope(*gpu_);
        gpu_->check(cuda::divide(static_cast<double*>(c.recv), own.count, divisor,
                                 cuda::CudaStream::native(stream)),
                    "launching a division");
        continue;
      }
      conversions.push_back({.source = sums_of(move),
                             .source_type = c.type,
                             .destination = c.recv,
                             .destination_type = c.widen ? DType::float32 : c.type,
                             .count = own.count,
                             .add = c.add,
                             .divisor = static_cast<float>(divisor)});
    }
    if (!conversions.empty()) device_.convert_all(conversions, stream);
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
  Registration registration_ = Registration::off;
  std::size_t windows_ = 0;
  std::atomic<std::size_t> registered_buffers_{0};
  Buffer tokens_;                     // A byte for each rank, for calls that move no data.
  std::shared_ptr<Session> session_;  // That of all ranks.
  Sessions sessions_;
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
