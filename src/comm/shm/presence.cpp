#include "comm/shm/presence.hpp"

#include <cerrno>

#include "base/thread.hpp"

namespace sw::shm {

Presence::Presence(const Board& board, Health& health)
    : board_(board), health_(health), seat_(board.seat(health.roster().rank)) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&seat_.life, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (errno != 0) fail_errno("can't make a robust mutex");
  sched_getaffinity(0, sizeof seat_.cpus, &seat_.cpus);

  const auto seated = std::make_shared<std::promise<void>>();
  const std::future<void> ready = seated->get_future();
  keeper_ = start_thread("sw-keeper", [this, seated] { keep(*seated); });
  ready.wait();
}

Presence::~Presence() {
  seat_.fate = Fate::left;
  ring(board_.notices().bell);
  leaving_ = true;
  ring(seat_.keeper_bell);
  keeper_.join();
}

void Presence::keep(std::promise<void>& seated) noexcept {
  pthread_mutex_lock(&seat_.life);
  seated.set_value();
  for (std::uint32_t seen = seat_.keeper_bell; !leaving_; seen = seat_.keeper_bell) {
    adopt_failure();
    sleep_on(seat_.keeper_bell, seen, std::chrono::hours(1));
  }
  pthread_mutex_unlock(&seat_.life);
}

Fate Presence::fate_of(int rank) const {
  Seat& seat = board_.seat(rank);
  if (&seat == &seat_ || seat.fate != Fate::present) return seat.fate;
  const int result = pthread_mutex_trylock(&seat.life);
  if (result == EOWNERDEAD) {
    Fate present = Fate::present;
    seat.fate.compare_exchange_strong(present, Fate::died);
    pthread_mutex_consistent(&seat.life);
  }
  if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&seat.life);
  return seat.fate;
}

void Presence::announce_refusal(const Signature& refusal) noexcept {
  seat_.refusal.assign(refusal);
  if (seat_.last_refused + 1 != refusal.number) seat_.first_refused = refusal.number;
  seat_.last_refused = refusal.number;
  ring(board_.notices().bell);
}

// The run's ends are read in the opposite order to their writing, so a torn pair is an empty run.
// The reason may be a later refusal's.
std::optional<Signature> Presence::refusal_of(int rank, std::uint64_t call) const {
  const Seat& seat = board_.seat(rank);
  if (seat.last_refused < call || seat.first_refused > call) return std::nullopt;
  Signature refusal = seat.refusal;
  refusal.number = call;
  return refusal;
}

void Presence::spread(const Error& error) noexcept {
  if (any_failed()) return;
  seat_.failure_status = error.status();
  std::string_view(error.what()).copy(seat_.failure_text.data(), seat_.failure_text.size() - 1);
  const Roster& roster = health_.roster();
  std::uint32_t none = 0;
  board_.notices().first_failed.compare_exchange_strong(
      none, static_cast<std::uint32_t>(roster.rank) + 1);
  ring(board_.notices().bell);
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (rank != roster.rank) ring(board_.seat(rank).keeper_bell);
  }
}

void Presence::adopt_failure() const noexcept {
  if (!any_failed() || health_.poisoned()) return;
  const Seat& failed = board_.seat(static_cast<int>(board_.notices().first_failed - 1));
  if (&failed != &seat_) health_.adopt({failed.failure_status, failed.failure_text.data()});
}

}  // namespace sw::shm
