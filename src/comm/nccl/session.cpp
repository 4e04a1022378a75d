#include "comm/nccl/session.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/thread.hpp"
#include "device/cuda/reclaimer.hpp"

namespace sw::nccl {
namespace {

// Flushing a rank's last sends takes milliseconds, but NCCL may also wait for peers to close.
constexpr double kFinalizeSeconds = 2;
// Ample for ranks that leave together, so that a process seldom exits with a thread in NCCL.
constexpr double kReleaseSeconds = 10;

}  // namespace

void Session::raise(ncclResult_t result, const char* what) const {
  const std::string detail = nccl_.get_last_error(comm_);
  fail(SW_ERROR_DEVICE, "NCCL ", nccl_.version_text(), " failed ", what, " on GPU ", gpu_->index(),
       ": ", nccl_.get_error_string(result), detail.empty() ? "" : ": ", detail);
}

void Session::require_open() const {
  if (comm_ == nullptr) fail(SW_ERROR_ABORTED, "the NCCL communicator has been closed");
}

void Session::settle(ncclResult_t result, const char* what, const Check& check) {
  for (const cuda::Backoff backoff; result == ncclInProgress;) {
    const ncclResult_t asked = nccl_.get_async_error(comm_, &result);
    if (failed(asked)) raise(asked, what);
    if (result != ncclInProgress) break;
    check();
    backoff.pause();
  }
  if (result != ncclSuccess) raise(result, what);
}

void Session::join(const ncclUniqueId& id, int rank, int size, const Check& check) {
  if (environment("NCCL_COMM_BLOCKING") == "1") {
    log_warn("NCCL_COMM_BLOCKING is set, so a failure can't end a call that waits inside NCCL");
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const std::lock_guard lock(mutex_);
  const cuda::Gpu::Scope scope(*gpu_);
  settle(nccl_.init_rank_config(&comm_, size, id, rank, &config), "to start", check);
}

void Session::borrow(ncclComm_t comm, int rank, int size) {
  int its_rank = -1;
  int its_size = -1;
  int its_gpu = -1;
  require(nccl_.user_rank(comm, &its_rank) == ncclSuccess &&
              nccl_.count(comm, &its_size) == ncclSuccess &&
              nccl_.cu_device(comm, &its_gpu) == ncclSuccess,
          "nccl_comm is not a communicator that is ready for use");
  require(its_rank == rank && its_size == size && its_gpu == gpu_->index(), "nccl_comm is rank ",
          its_rank, " of ", its_size, " on GPU ", its_gpu, ", but this is rank ", rank, " of ",
          size, " on GPU ", gpu_->index());
  const std::lock_guard lock(mutex_);
  comm_ = comm;
  borrowed_ = true;
}

void Session::launch(const std::function<ncclResult_t(ncclComm_t)>& calls, const Check& check) {
  const std::lock_guard lock(mutex_);
  check();
  require_open();
  const cuda::Gpu::Scope scope(*gpu_);
  settle(nccl_.group_start(), "to start a group", check);
  const ncclResult_t added = calls(comm_);
  // The thread's group must end whatever went wrong in it, or it would swallow later calls.
  const ncclResult_t ended = nccl_.group_end();
  settle(failed(added) ? added : ended, "to launch a collective", check);
}

void Session::poll() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || comm_ == nullptr) return;
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = nccl_.get_async_error(comm_, &state);
  if (failed(asked) || failed(state)) raise(failed(asked) ? asked : state, "in a collective");
}

Buffer Session::allocate_registered(std::size_t bytes) {
  cuda::reclaimer::collect();
  const std::lock_guard lock(mutex_);
  require_open();
  const cuda::Gpu::Scope scope(*gpu_);
  void* data = nullptr;
  if (nccl_.mem_alloc(&data, bytes) != ncclSuccess) return {};
  void* registration = nullptr;
  if (const auto result = nccl_.register_buffer(comm_, data, bytes, &registration);
      failed(result)) {
    nccl_.mem_free(data);
    raise(result, "to register a buffer");
  }
  if (registration != nullptr) registrations_.insert(registration);
  return cuda::reclaimer::guard({data, bytes, [self = shared_from_this(), data, registration] {
                                   self->free_registered(data, registration);
                                 }});
}

void Session::free_registered(void* data, void* registration) noexcept {
  const cuda::Gpu::Scope scope(*gpu_);
  {
    const std::lock_guard lock(mutex_);
    if (registrations_.erase(registration) != 0) nccl_.deregister_buffer(comm_, registration);
  }
  nccl_.mem_free(data);
}

void Session::deregister_all() {
  for (void* registration : registrations_) nccl_.deregister_buffer(comm_, registration);
  registrations_.clear();
}

// NCCL's destroy and abort stop this rank's work at once, but return only when the machine's other
// ranks have called them too, or exited. A thread is left to wait for those that don't.
void Session::release(decltype(Library::destroy) end, ncclComm_t comm) const noexcept {
  const auto work = [end, comm, gpu = gpu_] {
    const cuda::Gpu::Scope scope(*gpu);
    end(comm);
  };
  try {
    const auto task = std::make_shared<std::packaged_task<void()>>(work);
    const std::future<void> ended = task->get_future();
    std::thread thread = start_thread("sw-nccl-release", [task] { (*task)(); });
    const std::chrono::duration<double> patience(std::min(kReleaseSeconds, timeout_ / 2));
    ended.wait_for(patience) == std::future_status::ready ? thread.join() : thread.detach();
  } catch (const std::exception&) {
    work();  // No thread could be made.
  }
}

bool Session::abort() noexcept {
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) return true;
  const cuda::Gpu::Scope scope(*gpu_);
  ncclComm_t comm = std::exchange(comm_, nullptr);
  registrations_.clear();  // They go with the communicator.
  if (borrowed_) return nccl_.revoke != nullptr && !failed(nccl_.revoke(comm, 0));
  release(nccl_.abort, comm);
  return true;
}

void Session::close() noexcept {
  try {
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    const cuda::Gpu::Scope scope(*gpu_);
    deregister_all();
    if (!borrowed_) {
      const cuda::Backoff clock;
      settle(nccl_.finalize(comm_), "to finish", [&] {
        if (clock.elapsed() > kFinalizeSeconds) fail(SW_ERROR_TIMEOUT, "NCCL is slow to finish");
      });
      release(nccl_.destroy, comm_);
    }
    comm_ = nullptr;
  } catch (const std::exception& error) {
    log_debug(error.what(), ", so it is aborted");
    abort();
  }
}

}  // namespace sw::nccl
