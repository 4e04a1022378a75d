#pragma once

#include <memory>

#include "comm/transports/net/wire.hpp"
#include "comm/transports/ucx/library.hpp"

namespace sw::ucx {

// UCX, started with Shardwire's preferences wherever the site has none.
struct Context {
  explicit Context(const net::WireOptions& options);

  std::string devices;  // In words, for messages.
  bool rdma = false;    // Whether it may be using an RDMA port.
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> handle{nullptr, library().ucp_cleanup};
};

}  // namespace sw::ucx
