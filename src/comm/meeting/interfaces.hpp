// Which network interface carries a job.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/meeting/address.hpp"
#include "comm/meeting/bootstrap.hpp"

namespace sw::net {

// One address of an interface that is up.
struct Interface {
  std::string name;
  std::string address;
  bool loopback = false;
  bool bridge = false;
  bool default_route = false;
};

struct InterfaceClues {
  std::string override_name{};  // SHARDWIRE_INTERFACE
  bool one_machine = false;
  std::string source{};  // The local address from which rank 0's machine is reached, if known.
};

// Prefers, in this order: the override; loopback, for one machine; the interface that reaches rank
// 0; the default route's; one that is no bridge. IPv4 comes before IPv6.
Interface choose_interface(std::span<const Interface> table, const InterfaceClues& clues);

std::vector<Interface> list_interfaces();

// Chooses among this machine's interfaces, with the clues that this process has.
Interface choose_interface(const std::string& override_name, bool one_machine);

// Ranks on rank 0's machine may reach it over loopback, which says nothing of the network that the
// others came by. They take the address from which they would reach one of those. Collective.
void share_sources(Bootstrap& bootstrap, int size);

// Notes the local address at which this process met its job. Communicators made later, by a split
// or a callback, have no address of their own to go by.
void remember_source(const Address& local);

}  // namespace sw::net
