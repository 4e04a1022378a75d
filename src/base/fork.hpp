#pragma once

#include "base/descriptor.hpp"

namespace sw {

// Owns a descriptor that a forked child, such as a data loader, must not keep: it would hold a
// connection, a lock or a removed file's space for as long as it lives.
class UnforkedDescriptor {
 public:
  UnforkedDescriptor() = default;
  explicit UnforkedDescriptor(int number);
  UnforkedDescriptor(UnforkedDescriptor&&) noexcept = default;
  UnforkedDescriptor& operator=(UnforkedDescriptor&&) noexcept = default;
  ~UnforkedDescriptor() { leave_open_in_children(); }

  [[nodiscard]] int get() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  // Closes it now. Returns false, with errno set, if the system reports an error.
  [[nodiscard]] bool close() noexcept;

 private:
  // It must come before the descriptor is closed, since its number may then be reused.
  void leave_open_in_children() const noexcept;

  Descriptor descriptor_;
};

}  // namespace sw
