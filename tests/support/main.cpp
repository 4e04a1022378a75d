#include <gtest/gtest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  for (const char* name : {"UCX_NET_DEVICES", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}) {
    setenv(name, "lo", 1);
  }
  setenv("RC_PARAMS", "seed=1", 0);
  testing::InitGoogleTest(&argc, argv);
  if (RUN_ALL_TESTS() != 0) return EXIT_FAILURE;

  constexpr int kSkipped = 77;  // As cmake/DiscoverTests.cmake tells ctest.
  const auto* tests = testing::UnitTest::GetInstance();
  return tests->skipped_test_count() > 0 && tests->successful_test_count() == 0 ? kSkipped : 0;
}
