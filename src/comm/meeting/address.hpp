#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sw::net {

// An IPv4 or IPv6 address and a port.
class Address {
 public:
  Address() = default;
  explicit Address(const sockaddr& address);
  // What `socket` is bound to.
  static Address of(int socket);

  [[nodiscard]] const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&bytes_); }
  [[nodiscard]] socklen_t size() const { return is_v6() ? sizeof bytes_ : sizeof(sockaddr_in); }
  [[nodiscard]] int family() const { return bytes_.sin6_family; }
  [[nodiscard]] bool is_v6() const { return family() == AF_INET6; }
  [[nodiscard]] bool is_loopback() const;

  [[nodiscard]] std::string host() const;
  // "10.0.0.1:29400" or "[fd00::1]:29400"
  [[nodiscard]] std::string text() const;
  // The same port on every interface.
  [[nodiscard]] Address wildcard() const;

 private:
  sockaddr_in6 bytes_{};  // Or a sockaddr_in, which starts with the same family and port.
};

struct HostAndPort {
  std::string host;
  std::uint16_t port = 0;
};

// Splits "host:port" or "[v6]:port".
HostAndPort parse_address(const std::string& text);
// The result is never empty.
std::vector<Address> resolve(const HostAndPort& address);
// Whether `host` is "localhost" or a number, and so means the same on every machine's resolver.
bool is_literal(const std::string& host);

// The local address from which the kernel would reach `remote`. Sends nothing.
std::optional<Address> source_for(const Address& remote);

}  // namespace sw::net
