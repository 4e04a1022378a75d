// Expectations on the statuses of the C API.
#pragma once

#include <gtest/gtest.h>
#include <shardwire/types.h>

#include <functional>
#include <string>

#define ASSERT_OK(call) ASSERT_EQ((call), SW_OK) << sw_last_error()
#define EXPECT_OK(call) EXPECT_EQ((call), SW_OK) << sw_last_error()
// The call returns `status`, and its message holds `text`.
#define EXPECT_FAILS(call, status, text) \
  EXPECT_TRUE(::sw::test::failed_with((call), (status), (text)))
// The string `text` holds `part`.
#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, (part), (text))

namespace sw::test {

testing::AssertionResult failed_with(sw_status got, sw_status wanted, const std::string& text);

// Throws the library's message, for helpers that can't use ASSERT_OK.
void ok(sw_status status);

// The message of what `work` throws, or "no error".
std::string error_of(const std::function<void()>& work);

}  // namespace sw::test
