#include "staging/side_stream.hpp"

namespace sw {
namespace {

// Once the communicator is poisoned no collective blocks, so only kernels can be left to wait for.
constexpr double kSecondsAfterFailure = 30;

}  // namespace

EventPtr record_event(Device& device, Stream& stream) {
  EventPtr event = device.create_event();
  stream.record(*event);
  return event;
}

void wait_unless_poisoned(const Communicator& comm, Event& event) {
  constexpr double kSecondsBetweenChecks = 0.05;
  while (!event.wait_for(kSecondsBetweenChecks)) comm.check();
}

SideStream::SideStream(Communicator& comm, const char* purpose, bool overlap)
    : comm_(comm),
      own_(overlap ? comm.device().create_stream(purpose) : nullptr),
      last_use_(comm.device().create_event()) {}

void SideStream::drain() noexcept {
  if (own_) comm_.drain(*own_);
  try {
    try {
      comm_.wait(*last_use_);
    } catch (const Error&) {
      last_use_->wait_for(kSecondsAfterFailure);
    }
  } catch (...) {
    return;  // The work failed, so it has ended.
  }
}

}  // namespace sw
