#include "support/ranks.hpp"

namespace sw::test {
namespace {

using Lines = std::vector<std::pair<sw_log_level, std::string>>;

void keep(void* lines, sw_log_level level, const char* message) {
  static_cast<Lines*>(lines)->emplace_back(level, message);
}

void join_and_abort() {
  Job(1).run(0, [](const Rank& self) { sw_comm_abort(self.comm, "bad batch"); });
}

TEST(LogCallback, GetsTheLinesUpToItsLevelInsteadOfStandardError) {
  Process([] {
    const ScopedVariable level("SHARDWIRE_LOG", "debug");
    Lines lines;
    testing::internal::CaptureStderr();
    ASSERT_OK(sw_set_log_callback(keep, &lines, SW_LOG_WARN));
    join_and_abort();
    EXPECT_EQ(lines, (Lines{{SW_LOG_WARN, "rank 0: aborted: bad batch"}}));

    lines.clear();
    ASSERT_OK(sw_set_log_callback(keep, &lines, SW_LOG_INFO));
    join_and_abort();
    ASSERT_GE(lines.size(), 2U);
    EXPECT_EQ(lines.front().first, SW_LOG_INFO);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");

    lines.clear();
    testing::internal::CaptureStderr();
    ASSERT_OK(sw_set_log_callback(nullptr, nullptr, 0));
    join_and_abort();
    EXPECT_CONTAINS(testing::internal::GetCapturedStderr(), "bad batch");
    EXPECT_TRUE(lines.empty());
    EXPECT_FAILS(sw_set_log_callback(keep, &lines, 4), SW_ERROR_ARGUMENT, "not an sw_log_level");
  }).finish();
}

TEST(StatusNames, AreThoseOfTheHeader) {
  EXPECT_STREQ(sw_status_name(SW_OK), "SW_OK");
  EXPECT_STREQ(sw_status_name(SW_ERROR_PEER), "SW_ERROR_PEER");
  EXPECT_STREQ(sw_status_name(SW_ERROR_INTERNAL), "SW_ERROR_INTERNAL");
  for (const sw_status unknown : {-1, 16}) EXPECT_STREQ(sw_status_name(unknown), "unknown status");
}

}  // namespace
}  // namespace sw::test
