#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sw::net {

// An IPv4 or IPv6 address and a port, or the name of a Unix socket.
class Address {
 public:
  Address() = default;
  explicit Address(const sockaddr& address);
  // The name is abstract, so it leaves no file behind.
  static Address local(const std::string& name);
  // What `socket` is bound to.
  static Address of(int socket);

  [[nodiscard]] const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&bytes_); }
  [[nodiscard]] socklen_t size() const { return size_; }
  [[nodiscard]] int family() const { return data()->sa_family; }
  [[nodiscard]] bool is_local() const { return family() == AF_UNIX; }
  [[nodiscard]] bool is_v6() const { return family() == AF_INET6; }
  [[nodiscard]] bool is_loopback() const;

  [[nodiscard]] std::string host() const;
  // "10.0.0.1:29400", "[fd00::1]:29400" or "@name"
  [[nodiscard]] std::string text() const;
  // The same port on every interface.
  [[nodiscard]] Address wildcard() const;

 private:
  union {
    sockaddr_un local;
    sockaddr_in6 ip;  // Or a sockaddr_in, which starts with the same family and port.
  } bytes_{};
  socklen_t size_ = sizeof bytes_;
};

// How a message names the address at which `job` meets. A Unix socket's name is only a hash.
std::string place_of(const Address& address, const std::string& job);

struct HostAndPort {
  std::string host;
  std::uint16_t port = 0;
};

// Splits "host:port" or "[v6]:port".
HostAndPort parse_address(const std::string& text);
// The result is never empty.
std::vector<Address> resolve(const HostAndPort& address);
// As resolve, but on failure it returns nothing, and sets `reason`.
std::vector<Address> try_resolve(const HostAndPort& address, std::string& reason);
// Whether no interface of this machine has the address.
bool is_foreign(const Address& address);
// Whether `host` is "localhost" or a number, and so means the same on every machine's resolver.
bool is_literal(const std::string& host);

// The local address from which the kernel would reach `remote`. Sends nothing.
std::optional<Address> source_for(const Address& remote);

}  // namespace sw::net
