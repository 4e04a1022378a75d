#include <gtest/gtest.h>

#include "comm/transports/nccl/availability.hpp"
#include "comm/transports/nccl/library.hpp"

namespace sw::nccl {
namespace {

// This needs no GPU, so it is the one test that meets the real NCCL on any machine that has it.
TEST(NcclLibrary, TheInstalledOneHasEveryFunctionThatItsVersionPromises) {
  const std::string reason = unavailable_reason();
  if (reason.starts_with("NCCL is not available")) GTEST_SKIP() << reason;
  ASSERT_EQ(reason, "");
  const Library& nccl = Library::open();
  EXPECT_TRUE(nccl.version_text().starts_with("2."));
  EXPECT_STREQ(nccl.get_error_string(ncclSuccess), "no error");
  EXPECT_EQ(nccl.register_buffer != nullptr, nccl.version >= 21900);
}

}  // namespace
}  // namespace sw::nccl
