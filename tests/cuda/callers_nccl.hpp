#pragma once

#include "comm/transports/nccl/library.hpp"
#include "support/ranks.hpp"

namespace sw::test {

inline sw_comm_info info_of(sw_comm* comm) {
  sw_comm_info info;
  ok(sw_comm_get_info(comm, &info, sizeof info));
  return info;
}

// A blocking ncclComm_t of the same ranks, as a framework would have made. Collective.
inline ncclComm_t make_callers_nccl(const Rank& self) {
  const nccl::Library& nccl = nccl::Library::open();
  EXPECT_EQ(cudaSetDevice(info_of(self.comm).device_index), cudaSuccess);
  std::vector<ncclUniqueId> id(1);
  if (self.rank == 0) {
    EXPECT_EQ(nccl.get_unique_id(id.data()), ncclSuccess);
  }
  const DeviceArray<ncclUniqueId> shared(self.comm, id);
  ok(sw_broadcast(shared.data(), shared.data(), sizeof id[0], SW_UINT8, 0, self.comm, nullptr));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = nullptr;
  EXPECT_EQ(nccl.init_rank_config(&comm, self.size, shared.read()[0], self.rank, &config),
            ncclSuccess);
  return comm;
}

}  // namespace sw::test
