// Property tests: RC_GTEST_PROP(Suite, Name, (arguments)) { RC_ASSERT(...); }
// They run from a fixed seed; RC_PARAMS="seed=7 max_success=10000" explores further.
#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/gtest.h>

namespace sw::test {

// A value in [low, high]. Unlike rc::gen::inRange, it covers the range from the first case on.
template <class T>
T pick(T low, T high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(low, high + 1));
}

}  // namespace sw::test
