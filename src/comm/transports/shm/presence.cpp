#include "comm/transports/shm/presence.hpp"

#include <cerrno>

#include "base/thread.hpp"

namespace sw::shm {

Presence::Presence(const ControlBlock& control, Health& health)
    : control_(control), health_(health), status_(control.status(health.roster().rank)) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&status_.life, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (errno != 0) fail_errno("can't make a robust mutex");
  sched_getaffinity(0, sizeof status_.cpus, &status_.cpus);

  const auto locked = std::make_shared<std::promise<void>>();
  const std::future<void> ready = locked->get_future();
  liveness_thread_ = start_thread("sw-liveness", [this, locked] { hold_life_mutex(*locked); });
  ready.wait();
}

Presence::~Presence() {
  status_.fate = Fate::left;
  wake_all(control_.flags().rounds.futex);
  leaving_ = true;
  wake_all(status_.liveness_futex);
  liveness_thread_.join();
}

void Presence::hold_life_mutex(std::promise<void>& locked) noexcept {
  pthread_mutex_lock(&status_.life);
  locked.set_value();
  for (std::uint32_t seen = status_.liveness_futex; !leaving_; seen = status_.liveness_futex) {
    adopt_failure();
    sleep_on(status_.liveness_futex, seen, std::chrono::hours(1));
  }
  pthread_mutex_unlock(&status_.life);
}

Fate Presence::fate_of(int rank) const {
  RankStatus& status = control_.status(rank);
  if (&status == &status_ || status.fate != Fate::present) return status.fate;
  const int result = pthread_mutex_trylock(&status.life);
  if (result == EOWNERDEAD) {
    Fate present = Fate::present;
    status.fate.compare_exchange_strong(present, Fate::died);
    pthread_mutex_consistent(&status.life);
  }
  if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&status.life);
  return status.fate;
}

void Presence::announce_refusal(const Signature& refusal) noexcept {
  status_.refusals.add(refusal);
  wake_all(control_.flags().rounds.futex);
}

void Presence::spread(const Error& error) noexcept {
  if (any_failed()) return;
  status_.failure_status = error.status();
  std::string_view(error.what()).copy(status_.failure_text.data(), status_.failure_text.size() - 1);
  const Roster& roster = health_.roster();
  std::uint32_t none = 0;
  control_.flags().first_failed.compare_exchange_strong(
      none, static_cast<std::uint32_t>(roster.rank) + 1);
  wake_all(control_.flags().rounds.futex);
  for (int rank = 0; rank < roster.size(); ++rank) {
    wake_all(control_.status(rank).messages.futex);
    if (rank != roster.rank) wake_all(control_.status(rank).liveness_futex);
  }
}

void Presence::adopt_failure() const noexcept {
  if (!any_failed() || health_.poisoned()) return;
  const RankStatus& failed = control_.status(static_cast<int>(control_.flags().first_failed - 1));
  if (&failed != &status_) health_.adopt({failed.failure_status, failed.failure_text.data()});
}

}  // namespace sw::shm
