#pragma once

#include <utility>

#include "comm/meeting/local_socket.hpp"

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

}  // namespace sw::net
