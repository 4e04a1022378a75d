// NCCL as nccl-tests drives it: a blocking communicator, one stream, and nothing else.

#include <array>
#include <cstdio>

#include "base/error.hpp"
#include "comm/transports/nccl/library.hpp"
#include "perf/collectives/backend.hpp"

namespace sw::perf {
namespace {

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(SW_ERROR_DEVICE, "CUDA: ", cudaGetErrorString(status));
}

class PlainNccl final : public Backend {
 public:
  explicit PlainNccl(sw_comm* comm) {
    const sw_comm_info info = info_of(comm);
    check_cuda(cudaSetDevice(info.device_index));
    ncclUniqueId id{};
    if (info.rank == 0) check_nccl(nccl_.get_unique_id(&id));
    const Memory shared = library_memory(comm, sizeof id);
    check(sw_copy(comm, &id, shared.get(), sizeof id, nullptr));
    check(sw_broadcast(shared.get(), shared.get(), sizeof id, SW_UINT8, 0, comm, nullptr));
    check(sw_copy(comm, shared.get(), &id, sizeof id, nullptr));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    check_nccl(nccl_.init_rank_config(&comm_, info.world_size, id, info.rank, &config));
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  PlainNccl(const PlainNccl&) = delete;
  PlainNccl& operator=(const PlainNccl&) = delete;
  ~PlainNccl() override {
    nccl_.destroy(comm_);
    cudaStreamDestroy(stream_);
  }

  void prepare(const std::vector<Call>& calls) override { calls_ = calls; }

  void launch() override {
    check_nccl(nccl_.group_start());
    for (const Call& call : calls_) add(call);
    check_nccl(nccl_.group_end());
  }

  void synchronize() override { check_cuda(cudaStreamSynchronize(stream_)); }

 private:
  void check_nccl(ncclResult_t result) const {
    if (result != ncclSuccess) fail(SW_ERROR_DEVICE, "NCCL: ", nccl_.get_error_string(result));
  }

  void add(const Call& c) const {
    constexpr std::array kOps{ncclSum, ncclMin, ncclMax, ncclAvg, ncclProd};
    const ncclDataType_t type = nccl::to_nccl(static_cast<DType>(c.dtype));
    const ncclRedOp_t op = kOps.at(c.op);
    switch (c.collective) {
      case Collective::all_gather:
        return check_nccl(nccl_.all_gather(c.send, c.recv, c.count, type, comm_, stream_));
      case Collective::reduce_scatter:
        return check_nccl(nccl_.reduce_scatter(c.send, c.recv, c.count, type, op, comm_, stream_));
      case Collective::all_reduce:
        return check_nccl(nccl_.all_reduce(c.send, c.recv, c.count, type, op, comm_, stream_));
      case Collective::broadcast:
        return check_nccl(nccl_.broadcast(c.send, c.recv, c.count, type, c.root, comm_, stream_));
      case Collective::reduce:
        return check_nccl(nccl_.reduce(c.send, c.recv, c.count, type, op, c.root, comm_, stream_));
      default:
        add_messages(c, type);
    }
  }

  void add_messages(const Call& c, ncclDataType_t type) const {
    const std::int64_t size = kTypeBytes[c.dtype];
    for (const Piece& p : c.gives) {
      const auto* from = static_cast<const std::byte*>(c.send) + p.send_offset * size;
      check_nccl(nccl_.send(from, p.count, type, p.taker, comm_, stream_));
    }
    for (const Piece& p : c.takes) {
      auto* to = static_cast<std::byte*>(c.recv) + p.recv_offset * size;
      check_nccl(nccl_.recv(to, p.count, type, p.giver, comm_, stream_));
    }
  }

  const nccl::Library& nccl_ = nccl::Library::open();
  ncclComm_t comm_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::vector<Call> calls_;
};

}  // namespace

DeviceName cuda_device_name(sw_comm* comm) {
  DeviceName name{.model = {"CUDA"}};
  cudaDeviceProp device{};
  // Only the header needs this, so a failure does not end the run.
  if (cudaGetDeviceProperties(&device, info_of(comm).device_index) != cudaSuccess) return name;
  std::snprintf(name.bus.data(), name.bus.size(), "%04x:%02x:%02x", device.pciDomainID,
                device.pciBusID, device.pciDeviceID);
  std::snprintf(name.model.data(), name.model.size(), "%s", device.name);
  return name;
}

Memory cuda_memory(sw_comm* comm, std::int64_t bytes) {
  check_cuda(cudaSetDevice(info_of(comm).device_index));
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, bytes > 0 ? bytes : 1));
  return {data, cudaFree};
}

std::unique_ptr<Backend> make_plain_nccl(sw_comm* comm) {
  return std::make_unique<PlainNccl>(comm);
}

}  // namespace sw::perf
