// How a host transport runs several messages so that none waits for another lane's.
#pragma once

#include <list>
#include <span>

#include "comm/calls/call.hpp"

namespace sw {

enum class Progress { none, some, done };

// Keeps the first unfinished message of each lane under way, as a Transfer(context, message) with
// `Progress advance()`, which never waits.
template <class Transfer, class Context>
class Lanes {
 public:
  struct Lane {
    Lane(Context& context, const SignedMessage& first)
        : message(&first), transfer(context, first) {}
    const SignedMessage* message;
    Transfer transfer;
  };

  // `messages` are sorted by lane.
  Lanes(Context& context, std::span<const SignedMessage> messages)
      : context_(context), messages_(messages) {}

  void start() {
    for (std::size_t i = 0; i < messages_.size(); ++i) {
      if (i == 0 || messages_[i].lane() != messages_[i - 1].lane()) {
        lanes_.emplace_back(context_, messages_[i]);
      }
    }
  }

  // Gives each lane a turn, and returns whether any moved.
  bool advance() {
    bool moved = false;
    for (auto lane = lanes_.begin(); lane != lanes_.end();) {
      const Progress progress = lane->transfer.advance();
      moved = moved || progress != Progress::none;
      if (progress != Progress::done) {
        ++lane;
        continue;
      }
      const SignedMessage* next = lane->message + 1;
      if (next != messages_.data() + messages_.size() && next->lane() == lane->message->lane()) {
        lanes_.emplace(lane, context_, *next);
      }
      lane = lanes_.erase(lane);
    }
    return moved;
  }

  [[nodiscard]] std::list<Lane>& unfinished() { return lanes_; }

 private:
  Context& context_;
  std::span<const SignedMessage> messages_;
  std::list<Lane> lanes_;
};

}  // namespace sw
