// What a connection carries once its two ends have proved themselves. The rank that made it sends
// messages, each behind a header. The other answers each paced one with a byte, its phase, when a
// receive has taken it. So these answers never queue behind data.
#pragma once

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "comm/transports/net/wire.hpp"

namespace sw::tcp {

using net::Phase;

struct MessageHeader {
  std::uint64_t bytes : 56;
  std::uint64_t phase : 8;
};

inline bool is_transient(int error) { return error == EAGAIN || error == EINTR; }

// Why a connection ended. `error` is an errno, or 0 for the end of its bytes.
inline std::string reason_for(int error) {
  return error == 0 ? "the connection was closed" : std::generic_category().message(error);
}

}  // namespace sw::tcp
