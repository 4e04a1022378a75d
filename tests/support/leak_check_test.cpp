// LeakSanitizer checks every rank as it exits, and must fail it for a leak and for nothing else.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>

#include "support/process.hpp"

namespace sw::test {
namespace {

class LeakCheck : public testing::Test {
  void SetUp() override {
    if (dlsym(RTLD_DEFAULT, "__lsan_do_leak_check") == nullptr) GTEST_SKIP() << "needs ASan";
  }
};

TEST_F(LeakCheck, FailsAChildThatLeaks) {
  testing::internal::CaptureStderr();
  const auto leak = [] { *static_cast<volatile int*>(new int) = 1; };
  // On a thread that ends, so that no stack keeps the address.
  const int code = Process([&] { std::thread(leak).join(); }).wait().code;
  const std::string report = testing::internal::GetCapturedStderr();
  EXPECT_NE(report.find("Direct leak of 4 byte(s)"), std::string::npos) << report;
  EXPECT_NE(code, 0);
}

TEST_F(LeakCheck, PassesAChildWhoseThreadStorageStarts16BytesIntoAPage) {
  Process([] {
    void* library = dlopen(THREAD_STORAGE_LIBRARY, RTLD_NOW);
    ASSERT_NE(library, nullptr);
    const auto storage = reinterpret_cast<void* (*)()>(dlsym(library, "thread_storage"));
    static std::atomic<std::uintptr_t> address;
    for (int threads = 0; address % 4096 != 16; ++threads) {
      if (threads == 256) GTEST_SKIP() << "this allocator puts no block there";
      address = 0;
      std::thread([storage] {
        address = reinterpret_cast<std::uintptr_t>(storage());
        while (true) pause();  // Only living threads are scanned.
      }).detach();
      ASSERT_TRUE(eventually([] { return address != 0; }));
    }
  }).finish();
}

}  // namespace
}  // namespace sw::test
