#include "comm/meeting/socket.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace sw::net {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<int> numbers;
};

// Never destroyed: a communicator's threads may still run while the process exits.
OpenSockets& open_sockets() {
  static OpenSockets* const sockets = [] {
    auto* made = new OpenSockets;
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     for (const int number : open_sockets().numbers) close(number);
                     open_sockets().numbers.clear();
                     open_sockets().mutex.unlock();
                   });
    return made;
  }();
  return *sockets;
}

}  // namespace

Socket::Socket(int number) : descriptor_(number) {
  if (!descriptor_) return;
  const std::lock_guard lock(open_sockets().mutex);
  open_sockets().numbers.insert(number);
}

Socket::~Socket() {
  if (!descriptor_) return;
  const std::lock_guard lock(open_sockets().mutex);
  open_sockets().numbers.erase(get());
  descriptor_ = {};
}

}  // namespace sw::net
