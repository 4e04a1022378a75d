// Abstract Unix sockets between processes of one user. They leave no file behind.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "comm/meeting/bootstrap.hpp"

namespace sw::local {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// These don't block. They return no descriptor if, in turn, the name is taken, nobody listens on
// it, or no process of this user is connecting.
Descriptor listen_on(const std::string& name);
Descriptor connect_to(const std::string& name);
Descriptor accept_from(const Descriptor& listener);

enum class Outcome { done, closed, late };

// These throw once the cancel word is set.
Outcome send_all(const Descriptor& socket, const void* data, std::size_t bytes,
                 const Deadline& deadline, const WaitLimits& limits);
Outcome receive_all(const Descriptor& socket, void* data, std::size_t bytes,
                    const Deadline& deadline, const WaitLimits& limits);

// Gives every rank a copy of the file that `make` returns on rank 0. Collective.
Descriptor share_file(Bootstrap& bootstrap, int rank, int size, const WaitLimits& limits,
                      const std::function<Descriptor()>& make);

}  // namespace sw::local
