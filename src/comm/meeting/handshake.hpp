// How a joining rank and rank 0, the leader, prove to each other that they hold one key, without
// sending it. This file does no I/O.
//
//   rank 0: challenge  a nonce
//   rank r: join       a nonce, who it is, and an HMAC-SHA-256 of both nonces and of that
//   rank 0: welcome    another HMAC of the same, or a refusal, or "later"
//
// The joining rank proves first, so that a stranger who connects gets nothing to test guesses on.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "comm/meeting/frame.hpp"

namespace sw::net {

using Key = std::array<unsigned char, 32>;

Key key_from_token(std::string_view token);

// Gives two ranks a key when all they have is an allgather that others may overhear.
class KeyPair {
 public:
  KeyPair();
  [[nodiscard]] const Key& public_key() const { return public_; }
  [[nodiscard]] Key shared_with(const Key& public_key) const;

 private:
  Key public_{};
  Key secret_{};
};

// How long either side waits for the other to do its part.
inline constexpr double kHandshakeSeconds = 10;

struct Introduction {
  std::string version;
  std::string job;
  int rank = 0;
  int size = 0;
  std::string who;  // "pid 4117 on node-b"
  int parent = 0;   // The pid of the process that started it.
};

// Rank 0's side of one connection.
class Challenger {
 public:
  struct Verdict {
    FrameType type;  // welcome or refusal
    std::string payload;
    Introduction joiner{};
  };

  Challenger();
  [[nodiscard]] const std::string& challenge() const { return nonce_; }
  // `key_of` gives the key that a rank must hold, and `holder_of` who has that rank already, if
  // anyone. Throws if `join` is malformed.
  [[nodiscard]] Verdict judge(std::string_view join, const Introduction& leader,
                              const std::function<Key(int)>& key_of,
                              const std::function<std::string(int)>& holder_of) const;

 private:
  std::string nonce_;
};

// The joining rank's side.
class Responder {
 public:
  Responder(std::string_view challenge, const Introduction& self, const Key& key);
  [[nodiscard]] const std::string& join() const { return join_; }
  // Rank 0's `who`. Throws unless the sender of `welcome` holds the key.
  [[nodiscard]] std::string accept(std::string_view welcome) const;

 private:
  Key key_;
  std::string transcript_;
  std::string join_;
};

}  // namespace sw::net
