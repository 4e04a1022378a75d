#include "comm/transports/nccl/watchdog.hpp"

#include "base/thread.hpp"

namespace sw::nccl {
namespace {

// A peer may exit after its last call. So its death fails a call only after this long, by when the
// observer would have seen the call end.
constexpr double kOverdueSeconds = 0.5;
// The host channel has the same timeout. It gets this many seconds to fail first, because it can
// name the ranks that are absent.
constexpr double kHostChannelLead = 1;
// How long aborted work gets to end, where NCCL can't be trusted to end it.
constexpr double kAbortedSeconds = 2;

// CUDA would otherwise end a graph capture on any other thread when this one makes a call.
void leave_captures_alone() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
}

}  // namespace

Watchdog::Watchdog(Health& health, HostTransport& host, cuda::Gpu& gpu, Sessions& sessions,
                   InFlightCalls& in_flight)
    : health_(health), host_(host), gpu_(gpu), sessions_(sessions), in_flight_(in_flight) {
  observer_ = start_thread("sw-nccl-observe", [this] { observe(); });
  try {
    decider_ = start_thread("sw-nccl-decide", [this] { decide(); });
  } catch (...) {
    stop();
    throw;
  }
}

Watchdog::~Watchdog() {
  for (const cuda::Backoff backoff; !health_.poisoned() && !in_flight_.idle();) backoff.pause();
  stop();
  if (health_.poisoned()) sessions_.abort();
}

void Watchdog::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  if (decider_.joinable()) decider_.join();
  observer_.join();
}

bool Watchdog::sleep_unless_stopping() {
  std::unique_lock lock(mutex_);
  return !wake_.wait_for(lock, kPollInterval, [this] { return stopping_; });
}

void Watchdog::observe() {
  const cuda::Gpu::Scope scope(gpu_);
  leave_captures_alone();
  while (sleep_unless_stopping()) in_flight_.idle();
}

void Watchdog::decide() {
  for (bool last = false; !last && !health_.poisoned();) {
    last = !sleep_unless_stopping();
    try {
      inspect();
    } catch (...) {
      // NCCL reports a peer's death as a network error, but the host channel knows who it was.
      host_.probe();
      health_.poison(current_error());
    }
  }
  if (health_.poisoned()) end_work();
}

void Watchdog::end_work() {
  if (sessions_.abort()) {
    if (!gpu_.has_unstoppable_work()) return;
    for (const cuda::Backoff backoff; !in_flight_.idle() && backoff.elapsed() < kAbortedSeconds;) {
      backoff.pause();
    }
  }
  try {
    if (!in_flight_.idle()) health_.check();
  } catch (const Error& poison) {
    gpu_.abandon(poison);
  }
}

void Watchdog::inspect() {
  health_.check();
  if (const std::optional<Error> failure = gpu_.failure()) throw Error(*failure);
  const std::optional<InFlightCalls::Oldest> oldest = in_flight_.oldest();
  if (!oldest) return;
  sessions_.poll();
  if (oldest->seconds > kOverdueSeconds) host_.probe();
  const double timeout = health_.limits().timeout;
  if (oldest->seconds < timeout + kHostChannelLead) return;
  const Signature& call = oldest->call;
  fail(SW_ERROR_TIMEOUT,
       call.number == 0 ? "starting NCCL" : cat(name_of(call), ", ", describe(call), ","),
       " has not ended on GPU ", gpu_.index(), " after ", timeout,
       " s: a rank's GPU is stuck or can't be reached; NCCL_DEBUG=INFO tells more");
}

}  // namespace sw::nccl
