// Bases for the tests that give host memory to their calls, and so skip on other devices.
#pragma once

#include <optional>

#include "net/hosts.hpp"
#include "support/ranks.hpp"

namespace sw::test {

class OnHost : public testing::Test {
 protected:
  void SetUp() override {
    if (test_device() != SW_DEVICE_HOST) GTEST_SKIP() << "uses host memory";
  }
};

// The parameter names a transport.
class OverTransport : public OnHost, public testing::WithParamInterface<const char*> {
  const ScopedVariable transport_{"SHARDWIRE_TRANSPORT", GetParam()};
};

class OnTwoHosts : public OnHost {
 protected:
  void SetUp() override {
    OnHost::SetUp();
    if (IsSkipped()) return;
    if (const std::string why = TwoHosts::obstacle(); !why.empty()) GTEST_SKIP() << why;
    hosts_.emplace();
  }

  std::optional<TwoHosts> hosts_;
};

}  // namespace sw::test
