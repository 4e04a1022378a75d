// Stream sockets, Unix or TCP, that never block. A Unix one joins only processes of one user.
#pragma once

#include <utility>

#include "comm/meeting/address.hpp"
#include "comm/meeting/descriptor.hpp"

namespace sw::net {

// A socket that a forked child closes at once. Otherwise a data loader's workers would keep a dead
// rank's connections open, and its port taken.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int number);
  Socket(Socket&&) noexcept = default;
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  [[nodiscard]] int get() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  local::Descriptor descriptor_;
};

// Returns no socket if the address is taken.
Socket listen_at(const Address& address);

// On failure these return no socket, and set `error` to an errno. A TCP connection may still be
// under way when connect_to() returns.
Socket connect_to(const Address& address, int& error);
Socket accept_from(const Socket& listener, int& error);

}  // namespace sw::net
