#include "device/thread_pool.hpp"

#include "base/thread.hpp"

namespace sw {

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  offered_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(std::size_t pieces, const std::function<void(std::size_t)>& body) {
  if (pieces == 0) return;
  const std::size_t wanted = std::min(pieces - 1, static_cast<std::size_t>(helpers_));
  Job job{body, pieces};
  std::unique_lock lock(mutex_);
  threads_.reserve(wanted);
  while (threads_.size() < wanted)
    threads_.push_back(start_thread("sw-worker", [this] { help(); }));
  jobs_.push_back(&job);
  for (std::size_t i = 0; i < wanted; ++i) offered_.notify_one();
  work_on(job, lock);
  left_.wait(lock, [&] { return job.helping == 0; });
  if (job.failure) std::rethrow_exception(job.failure);
}

void ThreadPool::help() {
  bind_this_thread(cpus_);
  std::unique_lock lock(mutex_);
  while (true) {
    offered_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    Job& job = *jobs_.front();
    ++job.helping;
    work_on(job, lock);
    if (--job.helping == 0) left_.notify_all();
  }
}

void ThreadPool::work_on(Job& job, std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  std::exception_ptr failure;
  try {
    for (std::size_t piece = job.next++; piece < job.pieces; piece = job.next++) job.body(piece);
  } catch (...) {
    failure = std::current_exception();
    job.next = job.pieces;
  }
  lock.lock();
  if (!job.failure) job.failure = std::move(failure);
  std::erase(jobs_, &job);
}

}  // namespace sw
