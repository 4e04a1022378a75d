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

UnforkedDescriptor::UnforkedDescriptor(int number) : descriptor_(number) {
  if (!descriptor_) return;
  const std::lock_guard lock(own_descriptors().mutex);
  own_descriptors().numbers.insert(number);
}

bool UnforkedDescriptor::close() noexcept {
  leave_open_in_children();
  return ::close(descriptor_.release()) == 0;
}

void UnforkedDescriptor::leave_open_in_children() const noexcept {
  if (!descriptor_) return;
  const std::lock_guard lock(own_descriptors().mutex);
  own_descriptors().numbers.erase(get());
}

}  // namespace sw
