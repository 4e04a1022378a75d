#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "device/topology.hpp"

namespace sw {

// Threads that help their callers through numbered pieces of work. They start when they are first
// needed, and sleep when there is nothing to do.
class ThreadPool {
 public:
  ThreadPool(int helpers, CpuSet cpus) : helpers_(helpers), cpus_(std::move(cpus)) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int helpers() const { return helpers_; }

  // Runs body(piece) for each piece. After an exception no piece starts; it is rethrown once the
  // running ones have ended. Several threads may call at once, and so may a body.
  void run(std::size_t pieces, const std::function<void(std::size_t)>& body);

 private:
  struct Job {
    const std::function<void(std::size_t)>& body;
    std::size_t pieces;
    std::atomic<std::size_t> next{0};
    int helping = 0;
    std::exception_ptr failure = nullptr;
  };

  void help();
  // Returns with the lock held, and the job no longer on offer.
  void work_on(Job& job, std::unique_lock<std::mutex>& lock);

  const int helpers_;
  const CpuSet cpus_;
  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable left_;
  std::vector<Job*> jobs_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace sw
