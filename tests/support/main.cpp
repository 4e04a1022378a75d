#include <gtest/gtest.h>

#include <cstdlib>

// GCC 12's runtime takes thread-local storage that starts 16 bytes into a page for that of an old
// glibc, reads its bounds from a header that isn't there, and crashes in the leak check. This turns
// that guess off. Such storage is scanned anyway, as the loader's memory.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "intercept_tls_get_addr=0";
}

int main(int argc, char** argv) {
  for (const char* name : {"UCX_NET_DEVICES", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}) {
    setenv(name, "lo", 1);
  }
  setenv("HWLOC_PLUGINS_PATH", "", 0);  // Every rank would load those for X11, OpenCL and XML.
  setenv("RC_PARAMS", "seed=1", 0);
  testing::InitGoogleTest(&argc, argv);
  if (RUN_ALL_TESTS() != 0) return EXIT_FAILURE;

  constexpr int kSkipped = 77;  // As cmake/DiscoverTests.cmake tells ctest.
  const auto* tests = testing::UnitTest::GetInstance();
  return tests->skipped_test_count() > 0 && tests->successful_test_count() == 0 ? kSkipped : 0;
}
