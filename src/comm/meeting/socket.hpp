// Stream sockets, Unix or TCP, that never block. A Unix one joins only processes of one user.
#pragma once

#include "base/fork.hpp"
#include "comm/meeting/address.hpp"

namespace sw::net {

using Socket = UnforkedDescriptor;

// Returns no socket if the address is taken.
Socket listen_at(const Address& address);

// On failure these return no socket, and set `error` to an errno. A TCP connection may still be
// under way when connect_to() returns.
Socket connect_to(const Address& address, int& error);
Socket accept_from(const Socket& listener, int& error);

}  // namespace sw::net
