#include "base/settings.hpp"

#include "support/process.hpp"
#include "support/status.hpp"

namespace sw {
namespace {

using test::ScopedVariable;

std::string refusal_of(const char* variable, const char* value) {
  const ScopedVariable scope(variable, value);
  try {
    Settings::from_environment();
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), SW_ERROR_ARGUMENT);
    return error.what();
  }
  return "accepted";
}

TEST(Settings, FollowTheEnvironmentAndTakeEmptyForUnset) {
  const ScopedVariable address("SHARDWIRE_ADDR", "node:1234");
  for (const bool set : {true, false}) {
    const ScopedVariable transport("SHARDWIRE_TRANSPORT", set ? "UCX" : "");
    const ScopedVariable timeout("SHARDWIRE_TIMEOUT", set ? "2.5" : "");
    const ScopedVariable silence("SHARDWIRE_SILENCE_TIMEOUT", set ? "90" : "");
    const Settings settings = Settings::from_environment();
    EXPECT_EQ(settings.silence, set ? 90 : 6);
    EXPECT_EQ(settings.transport, set ? TransportChoice::ucx : TransportChoice::automatic);
    EXPECT_EQ(settings.timeout, set ? 2.5 : 600);
    EXPECT_EQ(settings.address, "node:1234");
  }
}

TEST(Settings, ABadValueIsNamedWithItsVariable) {
  for (const char* value : {"0", "-1", "60s", "nan", "inf", "1e10", " ", "1,5"}) {
    EXPECT_CONTAINS(refusal_of("SHARDWIRE_TIMEOUT", value), cat("SHARDWIRE_TIMEOUT is \"", value));
  }
  for (const char* value : {"0", "1.9", "3601", "6s", "nan"}) {
    EXPECT_CONTAINS(refusal_of("SHARDWIRE_SILENCE_TIMEOUT", value), "seconds, from 2 to 3600");
  }
  EXPECT_CONTAINS(refusal_of("SHARDWIRE_TRANSPORT", "udp"), "one of auto, shm, ucx, nccl, tcp");
  for (const char* value : {"0", "-1", "1025", "2.5", "all"}) {
    EXPECT_CONTAINS(refusal_of("SHARDWIRE_THREADS", value), cat("SHARDWIRE_THREADS is \"", value));
  }
  EXPECT_CONTAINS(refusal_of("SHARDWIRE_LOG", "loud"), "SHARDWIRE_LOG is \"loud\"");
}

TEST(Log, PrintsNoticesUnlessItIsTurnedOff) {
  for (const std::string level : {"off", ""}) {
    const ScopedVariable scope("SHARDWIRE_LOG", level.c_str());
    Settings::from_environment();
    testing::internal::CaptureStderr();
    log_notice("waiting");
    EXPECT_EQ(testing::internal::GetCapturedStderr().ends_with("notice: waiting\n"), level.empty());
  }
}

TEST(Log, PrintsOnlyTheLevelsThatWereAskedFor) {
  const auto printed = [](const char* level) {
    const ScopedVariable scope("SHARDWIRE_LOG", level);
    Settings::from_environment();
    testing::internal::CaptureStderr();
    log_warn("lost ", 3);
    log_debug("detail");
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(printed("info"), cat("shardwire[", getpid(), "] warning: lost 3\n"));
  EXPECT_CONTAINS(printed("debug"), "debug: detail");
  EXPECT_EQ(printed(nullptr), "");
}

}  // namespace
}  // namespace sw
