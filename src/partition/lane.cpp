#include "partition/lane.hpp"

namespace sw {
namespace {

// Once the communicator is poisoned no collective blocks, so only kernels can be left to wait for.
constexpr double kSecondsAfterFailure = 30;

}  // namespace

Mark mark(Device& device, Stream& stream) {
  Mark event = device.create_event();
  stream.record(*event);
  return event;
}

Lane::Lane(Communicator& comm, const char* purpose, bool overlap)
    : comm_(comm),
      own_(overlap ? comm.device().create_stream(purpose) : nullptr),
      noted_(comm.device().create_event()) {}

void Lane::drain() noexcept {
  if (own_) comm_.drain(*own_);
  try {
    try {
      comm_.wait(*noted_);
    } catch (const Error&) {
      noted_->wait_for(kSecondsAfterFailure);
    }
  } catch (...) {
    return;  // The work failed, so it has ended.
  }
}

}  // namespace sw
