#include "comm/transports/ucx/site.hpp"

#include <filesystem>
#include <fstream>

#include "base/error.hpp"
#include "base/settings.hpp"

namespace sw::ucx {
namespace {

using Path = std::filesystem::path;

// Sorted, and empty if the folder can't be read.
std::set<Path> entries_of(const Path& folder) {
  std::error_code error;
  std::set<Path> entries;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.insert(entry->path());
  }
  return entries;
}

std::string first_line_of(const Path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

}  // namespace

// A name in a section for other processors counts too, and then keeps UCX's default.
SiteSettings::SiteSettings(const std::string& library_folder) {
  std::vector<std::string> folders{"/etc/ucx", environment("HOME"), environment("UCX_CONFIG_DIR"),
                                   "."};
  if (!library_folder.empty()) {
    folders.push_back(library_folder + "/../etc");
    folders.push_back(library_folder + "/../etc/ucx");
  }
  for (const std::string& folder : folders) {
    if (folder.empty()) continue;
    std::ifstream file(folder + "/ucx.conf");
    for (std::string line; std::getline(file >> std::ws, line);) {
      in_files_.insert(line.substr(0, line.find_first_of("=: \t")));
    }
  }
}

bool SiteSettings::has(const std::string& name) const {
  return in_files_.contains(name) || !environment(name.c_str()).empty();
}

bool has_rdma_devices() { return !entries_of(kRdmaFolder).empty(); }

std::vector<RdmaPort> list_rdma_ports(const std::string& folder) {
  std::vector<RdmaPort> ports;
  for (const Path& device : entries_of(folder)) {
    std::error_code error;
    if (std::filesystem::read_symlink(device / "device/driver", error).filename() == "efa")
      continue;
    for (const Path& path : entries_of(device / "ports")) {
      if (!first_line_of(path / "state").ends_with(" ACTIVE")) continue;
      RdmaPort& port = ports.emplace_back();
      port.name = cat(device.filename().string(), ":", path.filename().string());
      port.ethernet = first_line_of(path / "link_layer") == "Ethernet";
      if (!port.ethernet) continue;
      for (const Path& entry : entries_of(path / "gid_attrs/ndevs")) {
        port.interfaces.insert(first_line_of(entry));
      }
    }
  }
  return ports;
}

std::string devices_beside(const std::string& interface, bool chosen,
                           const std::vector<RdmaPort>& ports) {
  std::string devices = interface;
  for (const RdmaPort& port : ports) {
    if (chosen && port.ethernet && !port.interfaces.contains(interface)) continue;
    devices += "," + port.name;
  }
  return devices;
}

}  // namespace sw::ucx
