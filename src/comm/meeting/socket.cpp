#include "comm/meeting/socket.hpp"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.hpp"

namespace sw::net {
namespace {

Socket open_for(const Address& address) {
  return Socket(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// An abstract socket has no permissions, so both ends check the other's user.
bool is_this_user(const Socket& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Socket listen_at(const Address& address) {
  Socket listener = open_for(address);
  if (!listener && errno == EMFILE) fail_errno("can't open a socket");
  const int yes = 1;
  if (listener && setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
      bind(listener.get(), address.data(), address.size()) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  const int error = errno;
  if (error == EADDRINUSE) return {};
  fail(SW_ERROR_SYSTEM, "rank 0 can't listen at ", address.text(), ": ",
       std::generic_category().message(error));
}

Socket connect_to(const Address& address, int& error) {
  Socket socket = open_for(address);
  if (!socket && errno != EAFNOSUPPORT) fail_errno("can't open a socket");
  if (!socket ||
      (connect(socket.get(), address.data(), address.size()) != 0 && errno != EINPROGRESS)) {
    error = errno;
    // A network may recover, but a Unix socket only waits for its listener, or for room there.
    if (address.is_local() && error != ECONNREFUSED && error != EAGAIN && error != EINTR) {
      fail_errno("can't connect to a Unix socket");
    }
    return {};
  }
  if (address.is_local() && !is_this_user(socket)) {
    fail(SW_ERROR_PEER, "another user holds this job's socket, ", address.text(),
         "; all ranks must run as one user, and each job needs its own name");
  }
  if (Address::of(socket.get()).text() == address.text()) {
    // With nobody listening, the kernel may pick that very port and connect the socket to itself.
    const linger reset{.l_onoff = 1, .l_linger = 0};
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    error = ECONNREFUSED;
    return {};
  }
  return socket;
}

Socket accept_from(const Socket& listener, int& error) {
  Socket socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket && (!Address::of(listener.get()).is_local() || is_this_user(socket))) return socket;
  error = socket ? EACCES : errno;
  return {};
}

}  // namespace sw::net
