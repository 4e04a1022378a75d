// Every test on several ranks relies on a child's failure reaching the parent.
#include "support/process.hpp"

#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <stdexcept>

namespace sw::test {
namespace {

TEST(Process, ReportsEachWayInWhichAChildFails) {
  EXPECT_NONFATAL_FAILURE(Process([] { throw std::runtime_error("thrown"); }).finish(), "thrown");
  EXPECT_NONFATAL_FAILURE(Process([] { raise(SIGKILL); }).finish(), "signal 9");
  EXPECT_NONFATAL_FAILURE(Process([] { _exit(0); }).finish(), "exited with code 0");
  EXPECT_NONFATAL_FAILURE(Process([] { pause(); }).finish(0.01), "missed its deadline");

  // Forked first, so that the child doesn't inherit the interception of failures.
  Process failing([] { ASSERT_EQ(1, 2) << "asserted"; });
  EXPECT_NONFATAL_FAILURE(failing.finish(), "asserted");
}

TEST(Process, ReturnsAReplyOfAnyBytes) {
  const std::string text = std::string(" \n\0", 3) + std::string(1 << 20, '7');
  EXPECT_EQ(Process([&] { Process::reply(text); }).finish(), text);
}

TEST(Process, StopsAndResumes) {
  const Shared<std::atomic<bool>> go;
  Process child([&] { EXPECT_TRUE(eventually([&] { return go->load(); })); });
  child.stop();
  *go = true;
  child.signal(SIGCONT);
  child.finish();
}

TEST(Process, CapturesAProgramsOutput) {
  const int descriptors = descriptor_count();
  const Output output = run_program({"sh", "-c", "echo $WORD; echo b >&2; exit 3"}, {"WORD=a"});
  EXPECT_EQ(output.code, 3);
  EXPECT_EQ(output.out, "a\n");
  EXPECT_EQ(output.err, "b\n");
  EXPECT_EQ(descriptor_count(), descriptors);
}

}  // namespace
}  // namespace sw::test
