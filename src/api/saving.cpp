#include "api/saving.hpp"

#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/log.hpp"

namespace sw::api {
namespace {

struct TrackedSaver {
  sw_optimizer* optimizer;
  std::thread::id thread;  // The one that last saved.
};

struct SaverList {
  const pid_t process = getpid();
  std::mutex mutex;
  std::vector<TrackedSaver> savers;  // In the order of their last saves, which ranks share.
};

// Never destroyed, since exit handlers use it.
std::atomic<SaverList*> saver_list{nullptr};

// A forked child has none of its parent's saves, and may have found the mutex locked.
SaverList* own_saver_list() {
  SaverList* list = saver_list;
  return list != nullptr && list->process == getpid() ? list : nullptr;
}

void finish_saves_if(const std::function<bool(const TrackedSaver&)>& chosen) {
  SaverList* list = own_saver_list();
  if (list == nullptr) return;
  std::vector<TrackedSaver> savers;
  {
    const std::lock_guard lock(list->mutex);
    std::ranges::copy_if(list->savers, std::back_inserter(savers), chosen);
  }
  std::optional<Error> first;
  for (const TrackedSaver& saver : savers) {
    try {
      saver.optimizer->saves->wait();
    } catch (const Error& error) {
      if (first) log_notice(error.what());
      if (!first) first = error;
    }
  }
  if (first) fail(first->status(), first->what());
}

// Another thread may be in the middle of a call with its optimizer.
void finish_saves_at_exit() noexcept {
  const auto mine = [](const TrackedSaver& saver) {
    return saver.thread == std::this_thread::get_id();
  };
  if (guard([&] { finish_saves_if(mine); }) != SW_OK) log_notice(sw_last_error());
}

}  // namespace

void track_saves(sw_optimizer& optimizer) {
  static const int registered = std::atexit(finish_saves_at_exit);
  static_cast<void>(registered);
  if (SaverList* old = saver_list; old == nullptr || old->process != getpid()) {
    auto* made = new SaverList;
    if (!saver_list.compare_exchange_strong(old, made)) delete made;
  }
  untrack_saves(optimizer);
  SaverList& list = *saver_list;
  const std::lock_guard lock(list.mutex);
  list.savers.push_back({&optimizer, std::this_thread::get_id()});
}

void untrack_saves(sw_optimizer& optimizer) {
  SaverList* list = own_saver_list();
  if (list == nullptr) return;
  const std::lock_guard lock(list->mutex);
  std::erase_if(list->savers,
                [&](const TrackedSaver& saver) { return saver.optimizer == &optimizer; });
}

void finish_saves_on(const Communicator& comm) {
  finish_saves_if([&](const TrackedSaver& saver) {
    const Optimizer& optimizer = *saver.optimizer->optimizer;
    return &optimizer.comm() == &comm || &optimizer.slices().everyone() == &comm;
  });
}

}  // namespace sw::api
