// Runs a test's body on several real ranks, through the C API alone.
#pragma once

#include <gtest/gtest.h>
#include <shardwire/shardwire.h>

#include <functional>
#include <string>
#include <vector>

#include "support/process.hpp"
#include "support/queries.hpp"
#include "support/status.hpp"

namespace sw::test {

struct Rank {
  sw_comm* comm;
  int rank;
  int size;
};

// The device under test: SHARDWIRE_TEST_DEVICE, "host" (the default) or "cuda". Where it is absent
// every test is skipped, unless SHARDWIRE_TEST_REQUIRE_DEVICE=1.
sw_device_kind test_device();

// Whether run_ranks uses threads. A test that needs each rank to be a process then skips itself.
bool ranks_are_threads();

// Changes a rank's config before it joins.
using Configure = std::function<void(sw_comm_config&)>;

// A name that no other job has, for tests that start, kill or stop ranks themselves.
class Job {
 public:
  explicit Job(int world_size);

  [[nodiscard]] const std::string& name() const { return name_; }
  // For the device under test, with half of deadline() as its timeout. It points into the job.
  [[nodiscard]] sw_comm_config config(int rank) const;

  // Joins as `rank`, runs `body`, and destroys the communicator.
  void run(int rank, const std::function<void(const Rank&)>& body,
           const Configure& configure = {}) const;
  // Does so for every rank, each in a forked process.
  [[nodiscard]] std::vector<Process> start(const std::function<void(const Rank&)>& body,
                                           const Configure& configure = {}) const;

 private:
  int world_size_;
  std::string name_;
};

// Forks `world_size` ranks (threads with SHARDWIRE_TEST_THREADS=1), each with a communicator on the
// device under test. A rank's failed expectation, exception, crash or missed deadline fails the
// test.
void run_ranks(int world_size, const std::function<void(const Rank&)>& body,
               const Configure& configure = {});

// As run_ranks, and returns what each rank's body returned, for comparisons across jobs.
std::vector<std::string> collect_ranks(int world_size,
                                       const std::function<std::string(const Rank&)>& body,
                                       const Configure& configure = {});

// Memory of the device under test, which a test may reach only through copies.
template <class T>
class DeviceArray {
 public:
  DeviceArray(sw_comm* comm, const std::vector<T>& values) : comm_(comm), count_(values.size()) {
    ok(sw_buffer_create(comm, bytes(), &buffer_));
    ok(sw_buffer_data(buffer_, &data_));
    write(values);
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { sw_buffer_destroy(buffer_); }

  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }
  void write(const std::vector<T>& values) {
    ok(sw_copy(comm_, values.data(), data_, bytes(), nullptr));
  }
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(count_);
    ok(sw_copy(comm_, data_, values.data(), bytes(), nullptr));
    return values;
  }

 private:
  [[nodiscard]] int64_t bytes() const { return static_cast<int64_t>(count_ * sizeof(T)); }

  sw_comm* comm_;
  std::size_t count_;
  sw_buffer* buffer_ = nullptr;
  void* data_ = nullptr;
};

}  // namespace sw::test
