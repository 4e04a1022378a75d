// Descriptors that a forked child, such as a data loader, must not keep: it would hold a
// connection, a lock or a removed file's space for as long as it lives.
#pragma once

#include <utility>

namespace sw {

void close_in_children(int descriptor);
// Call it before closing the descriptor, whose number may then be reused.
void leave_open_in_children(int descriptor) noexcept;

// Owns such a descriptor.
class UnforkedDescriptor {
 public:
  UnforkedDescriptor() = default;
  explicit UnforkedDescriptor(int number) : number_(number) {
    if (number >= 0) close_in_children(number);
  }
  UnforkedDescriptor(UnforkedDescriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)) {}
  UnforkedDescriptor& operator=(UnforkedDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~UnforkedDescriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

}  // namespace sw
