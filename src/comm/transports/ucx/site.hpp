// What UCX will find on this machine: the site's own settings, and RDMA ports.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace sw::ucx {

// The settings that the environment or a ucx.conf gives a value. UCX lets a program's choice beat
// both, and can't say where a value came from.
class SiteSettings {
 public:
  // UCX also looks beside its own libraries, whose folder is known only once they are loaded.
  explicit SiteSettings(const std::string& library_folder = {});
  // `name` is such as "UCX_TLS".
  [[nodiscard]] bool has(const std::string& name) const;

 private:
  std::set<std::string> in_files_;
};

inline constexpr const char* kRdmaFolder = "/sys/class/infiniband";

bool has_rdma_devices();

struct RdmaPort {
  std::string name;                  // "mlx5_0:1"
  bool ethernet = false;             // RoCE, as opposed to InfiniBand.
  std::set<std::string> interfaces;  // Those whose addresses a RoCE port uses.
};

// The active ports on which a worker can sleep. That leaves out Amazon's EFA, which has no events.
std::vector<RdmaPort> list_rdma_ports(const std::string& folder = kRdmaFolder);

// "eth0,mlx5_0:1". Left to itself, UCX spreads TCP over every interface, reachable or not. Its
// older releases also take every RoCE port for reachable, so an interface that the user has
// `chosen` rules out those of other networks.
std::string devices_beside(const std::string& interface, bool chosen,
                           const std::vector<RdmaPort>& ports);

}  // namespace sw::ucx
