#include "base/fork.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace sw {
namespace {

struct OwnDescriptors {
  std::mutex mutex;
  std::set<int> numbers;
};

// Never destroyed: the library's threads may still run while the process exits.
OwnDescriptors& own_descriptors() {
  static OwnDescriptors* const descriptors = [] {
    auto* made = new OwnDescriptors;
    pthread_atfork([] { own_descriptors().mutex.lock(); }, [] { own_descriptors().mutex.unlock(); },
                   [] {
                     for (const int number : own_descriptors().numbers) close(number);
                     own_descriptors().numbers.clear();
                     own_descriptors().mutex.unlock();
                   });
    return made;
  }();
  return *descriptors;
}

}  // namespace

void close_in_children(int descriptor) {
  const std::lock_guard lock(own_descriptors().mutex);
  own_descriptors().numbers.insert(descriptor);
}

void leave_open_in_children(int descriptor) noexcept {
  const std::lock_guard lock(own_descriptors().mutex);
  own_descriptors().numbers.erase(descriptor);
}

UnforkedDescriptor::~UnforkedDescriptor() {
  if (number_ < 0) return;
  leave_open_in_children(number_);
  close(number_);
}

}  // namespace sw
