#include "programs/launchers.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

TEST(ThirtyTwoRanks, TrainToTheSameWeightsOverUcxAndSharedMemory) {
  const auto checksum = [](const char* transport) {
    const ScopedVariable choice("SHARDWIRE_TRANSPORT", transport);
    const Output output = run_built("", "byte_lm", "--json --ranks 32 --stage 3 --steps 1");
    EXPECT_EQ(output.code, 0) << output.err;
    EXPECT_CONTAINS(output.out, "\"ranks\": 32");
    return output.out.substr(output.out.find("\"checksum\""));
  };
  EXPECT_EQ(checksum("ucx"), checksum("shm"));
}

}  // namespace
}  // namespace sw::test
