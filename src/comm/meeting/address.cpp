#include "comm/meeting/address.hpp"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <memory>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace sw::net {
namespace {

// An abstract name follows a zero byte, and the address's size gives its length.
constexpr socklen_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;

}  // namespace

Address::Address(const sockaddr& address)
    : size_(address.sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in)) {
  std::memcpy(&bytes_, &address, size_);
}

Address Address::local(const std::string& name) {
  Address address;
  sockaddr_un& bytes = address.bytes_.local;
  bytes.sun_family = AF_UNIX;
  const std::size_t length = name.copy(&bytes.sun_path[1], sizeof bytes.sun_path - 1);
  address.size_ = kNameOffset + static_cast<socklen_t>(length);
  return address;
}

Address Address::of(int socket) {
  Address address;
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&address.bytes_), &address.size_) != 0) {
    fail_errno("getsockname");
  }
  return address;
}

bool Address::is_loopback() const {
  if (is_local()) return true;
  const std::string name = host();
  return name.starts_with("127.") || name.starts_with("::ffff:127.") || name == "::1";
}

std::string Address::host() const {
  std::array<char, NI_MAXHOST> name{};
  getnameinfo(data(), size(), name.data(), name.size(), nullptr, 0, NI_NUMERICHOST);
  return name.data();
}

std::string Address::text() const {
  if (is_local()) {
    return "@" + std::string(&bytes_.local.sun_path[1], std::max(size_, kNameOffset) - kNameOffset);
  }
  const std::uint16_t port = ntohs(bytes_.ip.sin6_port);
  return is_v6() ? cat("[", host(), "]:", port) : cat(host(), ":", port);
}

Address Address::wildcard() const {
  Address any;
  any.bytes_.ip = {};
  any.bytes_.ip.sin6_family = bytes_.ip.sin6_family;
  any.bytes_.ip.sin6_port = bytes_.ip.sin6_port;
  any.size_ = size_;
  return any;
}

std::string place_of(const Address& address, const std::string& job) {
  return address.is_local() ? cat("the socket of the job \"", job, "\"") : address.text();
}

HostAndPort parse_address(const std::string& text) {
  HostAndPort address;
  const std::size_t colon = text.rfind(':');
  bool valid = colon != std::string::npos;
  if (valid) {
    address.host = text.substr(0, colon);
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, address.port);
    const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
    if (bracketed) address.host = address.host.substr(1, address.host.size() - 2);
    valid = error == std::errc() && stop == end && address.port != 0 && !address.host.empty() &&
            (bracketed || address.host.find(':') == std::string::npos);
  }
  require(valid, "the address \"", text, "\" (SHARDWIRE_ADDR) must be host:port or [IPv6]:port, ",
          "with a port from 1 to 65535");
  return address;
}

std::vector<Address> try_resolve(const HostAndPort& address, std::string& reason) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  wanted.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &wanted, &found);
  if (error != 0) {
    reason = gai_strerror(error);
    return {};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    addresses.emplace_back(*entry->ai_addr);
  }
  // IPv4 comes first on all machines, whatever their resolvers prefer.
  std::ranges::stable_sort(addresses, {}, &Address::is_v6);
  return addresses;
}

std::vector<Address> resolve(const HostAndPort& address) {
  std::string reason;
  std::vector<Address> addresses = try_resolve(address, reason);
  require(!addresses.empty(), "can't resolve the host \"", address.host, "\": ", reason);
  return addresses;
}

bool is_foreign(const Address& address) {
  const Descriptor probe(socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe && bind(probe.get(), address.data(), address.size()) != 0 && errno == EADDRNOTAVAIL;
}

bool is_literal(const std::string& host) {
  in6_addr ignored{};
  return host == "localhost" || inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

std::optional<Address> source_for(const Address& remote) {
  const Descriptor probe(socket(remote.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || connect(probe.get(), remote.data(), remote.size()) != 0) return std::nullopt;
  return Address::of(probe.get());
}

}  // namespace sw::net
