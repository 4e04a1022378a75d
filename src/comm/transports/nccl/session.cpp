#include "comm/transports/nccl/session.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "base/thread.hpp"
#include "comm/meeting/bootstrap.hpp"
#include "device/cuda/reclaimer.hpp"

namespace sw::nccl {
namespace {

// A call that has held the handle for this long after a failure is waiting for a peer.
constexpr std::chrono::milliseconds kStuckCall{250};
// How long to wait for NCCL to end a communicator. It is ample for ranks that leave together, so
// a process seldom exits with a thread in NCCL.
constexpr double kEndSeconds = 10;

// Work that nothing can interrupt. If it has not ended with this object, its thread goes on alone.
class DetachableTask {
 public:
  DetachableTask(const char* name, std::function<ncclResult_t()> work) {
    const auto task = std::make_shared<std::packaged_task<ncclResult_t()>>(std::move(work));
    result_ = task->get_future();
    thread_ = start_thread(name, [task] { (*task)(); });
  }
  DetachableTask(const DetachableTask&) = delete;
  DetachableTask& operator=(const DetachableTask&) = delete;
  ~DetachableTask() { ends_within({}) ? thread_.join() : thread_.detach(); }

  [[nodiscard]] bool ends_within(std::chrono::duration<double> time) const {
    return result_.wait_for(time) == std::future_status::ready;
  }
  [[nodiscard]] ncclResult_t result() const { return result_.get(); }

 private:
  std::shared_future<ncclResult_t> result_;
  std::thread thread_;
};

}  // namespace

void Session::raise(ncclResult_t result, const char* what) const {
  const std::string detail = nccl_.get_last_error(nullptr);
  fail(SW_ERROR_DEVICE, "NCCL ", nccl_.version_text(), " failed ", what, " on GPU ", gpu_->index(),
       ": ", nccl_.get_error_string(result), detail.empty() ? "" : ": ", detail);
}

ncclComm_t Session::handle() const {
  ncclComm_t comm = comm_;
  if (comm == nullptr) fail(SW_ERROR_ABORTED, "the NCCL communicator has been closed");
  return comm;
}

void Session::await_result(ncclResult_t result, const char* what, const Check& check) {
  for (const cuda::Backoff backoff; result == ncclInProgress;) {
    const ncclResult_t asked = nccl_.get_async_error(handle(), &result);
    if (failed(asked)) raise(asked, what);
    if (result != ncclInProgress) break;
    check();
    backoff.pause();
  }
  if (result != ncclSuccess) raise(result, what);
}

ncclResult_t Session::start(const ncclUniqueId& id, int rank, int size) {
  const cuda::Gpu::Scope scope(*gpu_);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
#ifdef NCCL_CTA_POLICY_ZERO
  if (registration_ == Registration::copy_engine) config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
#endif
  ncclComm_t comm = nullptr;
  const ncclResult_t result = nccl_.init_rank_config(&comm, size, id, rank, &config);
  comm_ = comm;
  // If abort() came first, it found no handle.
  if (aborted_ && comm_.exchange(nullptr) != nullptr) nccl_.abort(comm);
  return result;
}

void Session::join(const ncclUniqueId& id, int rank, int size, const Check& check) {
  const std::lock_guard lock(mutex_);
  const DetachableTask starting("sw-nccl-start", [self = shared_from_this(), id, rank, size] {
    return self->start(id, rank, size);
  });
  while (!starting.ends_within(kPollInterval)) check();
  const cuda::Gpu::Scope scope(*gpu_);
  await_result(starting.result(), "to start", check);
}

void Session::borrow(ncclComm_t comm, int rank, int size) {
  require(registration_ != Registration::copy_engine,
          "SHARDWIRE_NCCL_REGISTER=copy-engine can't set the CTA policy of a borrowed nccl_comm; "
          "make that with NCCL_CTA_POLICY_ZERO, and use SHARDWIRE_NCCL_REGISTER=window");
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
  ncclComm_t comm = handle();
  const cuda::Gpu::Scope scope(*gpu_);
  await_result(nccl_.group_start(), "to start a group", check);
  const ncclResult_t added = calls(comm);
  // The thread's group must end whatever went wrong in it, or it would swallow later calls.
  const ncclResult_t ended = nccl_.group_end();
  await_result(failed(added) ? added : ended, "to launch a collective", check);
}

void Session::poll() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  ncclComm_t comm = comm_;
  if (!lock || comm == nullptr) return;
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = nccl_.get_async_error(comm, &state);
  if (failed(asked) || failed(state)) raise(failed(asked) ? asked : state, "in a collective");
}

Buffer Session::allocate_registered(std::size_t bytes) {
  cuda::reclaimer::collect();
  const std::lock_guard lock(mutex_);
  ncclComm_t comm = handle();
  const cuda::Gpu::Scope scope(*gpu_);
  void* data = nullptr;
  if (nccl_.mem_alloc(&data, bytes) != ncclSuccess) return {};
  void* registration = nullptr;
  if (const auto result = nccl_.register_buffer(comm, data, bytes, &registration); failed(result)) {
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
    // Registrations go with an aborted communicator.
    if (ncclComm_t comm = comm_; comm != nullptr) {
      if (auto window = windows_.extract(data)) {
        nccl_.deregister_window(comm, window.mapped().handle);
      }
      if (registrations_.erase(registration) != 0) nccl_.deregister_buffer(comm, registration);
    }
  }
  nccl_.mem_free(data);
}

// NCCL's destroy, abort and revoke stop this rank's work at once, but return only when the
// machine's other ranks have called them too, or exited. In 2.25 an abort may never return.
bool Session::end_on_thread(std::function<ncclResult_t()> end) const noexcept {
  const auto work = [self = shared_from_this(), end = std::move(end)] {
    const cuda::Gpu::Scope scope(*self->gpu_);
    return end();
  };
  try {
    const std::chrono::duration<double> limit(std::min(kEndSeconds, timeout_ / 2));
    const DetachableTask ending("sw-nccl-end", work);
    return ending.ends_within(limit) && !failed(ending.result());
  } catch (const std::exception&) {
    return !failed(work());  // No thread could be made.
  }
}

// A revoke and an abort both make a waiting launch return, but an abort also frees the handle under
// it. NCCL doesn't promise that to be safe, so an abort alone is only for the versions that can't
// revoke.
ncclResult_t Session::stop(ncclComm_t comm, bool in_call) {
  if (in_call && nccl_.revoke != nullptr && !failed(nccl_.revoke(comm, 0))) {
    const std::lock_guard call_has_returned(mutex_);
  }
  return nccl_.abort(comm);
}

bool Session::revoke_borrowed(ncclComm_t comm) noexcept {
  if (nccl_.revoke == nullptr) return false;
  revoking_ = true;
  return end_on_thread([this, comm] {
    const ncclResult_t result = nccl_.revoke(comm, 0);
    revoking_ = false;
    return result;
  });
}

bool Session::abort() noexcept {
  aborted_ = true;
  const std::unique_lock lock(mutex_, kStuckCall);
  ncclComm_t comm = comm_.exchange(nullptr);
  if (comm == nullptr) return true;
  if (borrowed_) return revoke_borrowed(comm);
  return end_on_thread([this, comm, in_call = !lock] { return stop(comm, in_call); });
}

void Session::close() noexcept {
  const std::lock_guard lock(mutex_);
  ncclComm_t comm = comm_.exchange(nullptr);
  if (comm == nullptr) return;
  const cuda::Gpu::Scope scope(*gpu_);
  for (const auto& [data, window] : windows_) nccl_.deregister_window(comm, window.handle);
  for (void* registration : registrations_) nccl_.deregister_buffer(comm, registration);
  if (!borrowed_) end_on_thread([this, comm] { return nccl_.destroy(comm); });
}

}  // namespace sw::nccl
