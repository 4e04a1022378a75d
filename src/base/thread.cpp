#include "base/thread.hpp"

#include <pthread.h>

#include <csignal>

#include "base/affinity.hpp"

namespace sw {
namespace {

// A new thread inherits its creator's mask, so no signal can slip in as it starts.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(const std::string& name, std::function<void()> body) {
  const BlockedSignals blocked;
  return std::thread([short_name = name.substr(0, 15), run = std::move(body)] {
    pthread_setname_np(pthread_self(), short_name.c_str());
    unpin_this_thread();
    run();
  });
}

}  // namespace sw
