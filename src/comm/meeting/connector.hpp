// How a rank connects to rank 0's listener.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/handshake.hpp"
#include "comm/meeting/link.hpp"

namespace sw::net {

struct Admission {
  Link link;
  std::string leader;  // Rank 0's `who`.
};

struct ConnectOptions {
  std::vector<Address> addresses;
  WaitLimits limits;
  bool known_to_listen = false;  // Rank 0 has been listening, so a refusal means it is gone.
  const char* advice = "";
  std::optional<HostAndPort> name{};  // Where the addresses came from, if they may change.
};

// Resolves rank 0's name, which may exist only once its container runs. The result is never empty.
std::vector<Address> await_name(const HostAndPort& name, int rank, const WaitLimits& limits);

// Connects again and again until rank 0 admits or refuses this rank, or the timeout ends.
Admission connect_to_leader(const ConnectOptions& options, const Introduction& self,
                            const Key& key);

// Shows this rank 0 to the one that holds `address`, which would otherwise take this job's ranks
// for its own.
void warn_other_leader(const Address& address, const Introduction& self, const Key& key,
                       const WaitLimits& limits);

}  // namespace sw::net
