// How a host transport runs several messages so that none waits for another lane's.
#pragma once

#include <list>
#include <optional>
#include <span>

#include "comm/calls/call.hpp"

namespace sw {

enum class Progress { none, some, done };

// Keeps the first unfinished message of each lane under way, once it is that message's turn. It is
// an End(context, message), whose `Progress advance()` never waits. context.wake_threads() wakes
// this rank's other threads that wait for messages.
template <class End, class Context>
class Lanes {
 public:
  // `messages` are sorted by lane.
  Lanes(Context& context, std::span<const SignedMessage> messages) : context_(context) {
    for (const SignedMessage& message : messages) {
      if (lanes_.empty() || lanes_.back().next->lane() != message.lane())
        lanes_.emplace_back().next = &message;
      lanes_.back().last = &message;
    }
  }

  // Gives each lane a turn, and returns whether any moved.
  bool advance() {
    bool moved = false;
    // All start before any copies, or a peer would have to wait for that copy.
    for (Lane& lane : lanes_) {
      if (lane.end || *lane.next->turn != lane.next->ticket) continue;
      lane.end.emplace(context_, *lane.next);
      moved = true;
    }
    for (auto lane = lanes_.begin(); lane != lanes_.end();) {
      const Progress progress = lane->end ? lane->end->advance() : Progress::none;
      moved = moved || progress != Progress::none;
      if (progress == Progress::done) {
        lane->end.reset();
        ++*lane->next->turn;
        if (lane->next++ == lane->last) {
          context_.wake_threads();
          lane = lanes_.erase(lane);
          continue;
        }
      }
      ++lane;
    }
    return moved;
  }

  [[nodiscard]] bool done() const { return lanes_.empty(); }

  // Calls visit(end, message) for each message that is under way.
  template <class Visit>
  void for_each(const Visit& visit) {
    for (Lane& lane : lanes_) {
      if (lane.end) visit(*lane.end, *lane.next);
    }
  }

 private:
  struct Lane {
    const SignedMessage* next = nullptr;
    const SignedMessage* last = nullptr;
    std::optional<End> end;
  };

  Context& context_;
  std::list<Lane> lanes_;
};

}  // namespace sw
