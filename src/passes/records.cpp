#include "passes/records.hpp"

#include <utility>

namespace sw {
namespace {

// A visit that no rank has made for once or twice this many passes is forgotten.
constexpr std::size_t kPassesRemembered = 16;

}  // namespace

void Records::began(const Opening& opening) {
  if (opening.reduces == 0) of(last_).successor = opening;
  last_ = opening.pass;
}

void Records::learn(Pass pass, const Path& all, bool ranks_differed) {
  Record& record = of(pass);
  if (ranks_differed) {
    record.varied = kPassesRemembered;
  } else if (record.varied > 0) {
    --record.varied;
  }
  if (record.varied == 0) {
    record.path = all;
    record.recent.clear();
    record.age = 0;
    return;
  }
  record.path = merge(record.path, all, pass);
  record.recent = merge(record.recent, all, pass);
  if (++record.age % kPassesRemembered == 0) record.path = std::exchange(record.recent, {});
  // A rank that left the record in backward would have to keep its gradients whole until the end.
  if (pass == Pass::forward) {
    Path& backward = of(Pass::backward).path;
    backward = merge(backward, mirror(all), Pass::backward);
  }
}

}  // namespace sw
