#include "comm/meeting/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <mutex>
#include <sstream>
#include <tuple>

#include "base/error.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"

namespace sw::net {
namespace {

struct RememberedSource {
  std::mutex mutex;
  std::string address;
};

RememberedSource& remembered() {
  static RememberedSource source;
  return source;
}

std::string source_clue() {
  {
    const std::lock_guard lock(remembered().mutex);
    if (!remembered().address.empty()) return remembered().address;
  }
  const std::string master = environment("MASTER_ADDR");
  if (master.empty()) return {};
  try {
    for (const Address& remote : resolve({master, 1})) {
      const std::optional<Address> source = source_for(remote);
      if (source && !source->is_loopback()) return source->host();
    }
  } catch (const Error& error) {
    log_warn("MASTER_ADDR is no help in choosing an interface: ", error.what());
  }
  return {};
}

// The interface of the IPv4 default route with the lowest metric, which the kernel lists first.
std::string default_route_interface() {
  std::ifstream routes("/proc/thread-self/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") return name;
  }
  return {};
}

std::string describe(std::span<const Interface> table) {
  std::string text;
  for (const Interface& entry : table) {
    text += cat(text.empty() ? "" : ", ", entry.name, " (", entry.address, ")");
  }
  return text.empty() ? "none" : text;
}

}  // namespace

Interface choose_interface(std::span<const Interface> table, const InterfaceClues& clues) {
  const auto merit = [&](const Interface& entry) {
    return std::tuple(entry.name == clues.override_name, entry.loopback == clues.one_machine,
                      entry.address == clues.source, entry.default_route, !entry.bridge,
                      entry.address.find(':') == std::string::npos);
  };
  const auto best = std::ranges::max_element(table, {}, merit);
  if (!clues.override_name.empty()) {
    require(best != table.end() && best->name == clues.override_name, "SHARDWIRE_INTERFACE is \"",
            clues.override_name,
            "\", which is not up or has no address; the candidates are: ", describe(table));
  } else if (best == table.end() || (best->loopback && !clues.one_machine)) {
    fail(SW_ERROR_UNAVAILABLE,
         "no network interface can reach the other ranks; the candidates are: ", describe(table));
  }
  return *best;
}

std::vector<Interface> list_interfaces() {
  ifaddrs* found = nullptr;
  if (getifaddrs(&found) != 0) fail_errno("can't list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(found, freeifaddrs);
  const std::string routed = default_route_interface();

  std::vector<Interface> table;
  for (const ifaddrs* entry = found; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    const std::string label = entry->ifa_name;  // Such as "eth0:1", for a second address.
    const std::string name = label.substr(0, label.find(':'));
    const std::string address = Address(*entry->ifa_addr).host();
    if (address.find('%') != std::string::npos) continue;  // Link-local: of no use to a peer.
    table.push_back({.name = name,
                     .address = address,
                     .loopback = (entry->ifa_flags & IFF_LOOPBACK) != 0,
                     .bridge = access(cat("/sys/class/net/", name, "/bridge").c_str(), F_OK) == 0,
                     .default_route = name == routed});
  }
  return table;
}

Interface choose_interface(const std::string& override_name, bool one_machine) {
  return choose_interface(list_interfaces(),
                          {override_name, one_machine, one_machine ? "" : source_clue()});
}

void share_sources(Bootstrap& bootstrap, int size) {
  const std::string mine = source_clue();
  const std::vector<std::string> all = gather_texts(bootstrap, size, mine);
  const auto known = std::ranges::find_if(all, [](const auto& other) { return !other.empty(); });
  if (!mine.empty() || known == all.end()) return;
  std::string ignored;
  for (const Address& remote : try_resolve({*known, 1}, ignored)) {
    if (const std::optional<Address> source = source_for(remote)) remember_source(*source);
  }
}

void remember_source(const Address& local) {
  if (local.is_loopback()) return;
  const std::lock_guard lock(remembered().mutex);
  remembered().address = local.host();
}

}  // namespace sw::net
