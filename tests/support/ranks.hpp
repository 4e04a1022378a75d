// Runs a test's body on several real ranks, through the C API alone.
#pragma once

#include <gtest/gtest.h>
#include <shardwire/shardwire.h>

#include <functional>
#include <string>
#include <vector>

#define ASSERT_OK(call) ASSERT_EQ((call), SW_OK) << sw_last_error()
#define EXPECT_OK(call) EXPECT_EQ((call), SW_OK) << sw_last_error()
// The call returns `status`, and its message holds `text`.
#define EXPECT_FAILS(call, status, text) \
  EXPECT_TRUE(::sw::test::failed_with((call), (status), (text)))

namespace sw::test {

testing::AssertionResult failed_with(sw_status got, sw_status wanted, const std::string& text);

// Throws the library's message, for helpers that can't use ASSERT_OK.
void ok(sw_status status);

struct Rank {
  sw_comm* comm;
  int rank;
  int size;
};

// The device under test: SHARDWIRE_TEST_DEVICE, "host" (the default) or "cuda".
sw_device_kind test_device();

// Forks `world_size` ranks (threads with SHARDWIRE_TEST_THREADS=1), each with a communicator on the
// device under test. A rank's failed expectation, exception, crash or missed deadline fails the
// test.
void run_ranks(int world_size, const std::function<void(const Rank&)>& body);

// As run_ranks, and returns what each rank's body returned, for comparisons across jobs.
std::vector<std::string> collect_ranks(int world_size,
                                       const std::function<std::string(const Rank&)>& body);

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
