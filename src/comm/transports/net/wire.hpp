// What carries bytes between machines. TCP and UCX are behind this seam, and all else is above it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/handshake.hpp"
#include "comm/meeting/interfaces.hpp"

namespace sw::net {

// Messages from one rank in one phase arrive in the order in which they were sent.
enum class Phase : std::uint8_t { bruck, chunk, send_signature, recv_signature, message };

// A send of this size or more ends only once its receiver has asked for it, so that a fast sender
// can't fill a slow one's memory.
inline constexpr std::size_t kPacedBytes = std::size_t{32} << 10;

struct Transfer {
  int peer;
  Phase phase;
  bool receiving;
  std::uintptr_t handle = 0;  // The wire's own.
};

// Tagged messages to and from the other ranks. A peer is connected when it is first sent to. No
// function but flush() and close() waits, and one thread at a time calls them. A failure of this
// rank's own is thrown, while a broken connection shows in fault_of().
class Wire {
 public:
  virtual ~Wire() = default;

  [[nodiscard]] virtual const char* name() const = 0;
  // What the other ranks need to reach this one.
  [[nodiscard]] virtual std::string address() const = 0;
  virtual void start(std::vector<std::string> addresses) = 0;

  // These start a transfer that is not empty, and set its handle. A receive may have more room than
  // its message needs.
  virtual void send(Transfer& transfer, const void* data, std::size_t bytes) = 0;
  virtual void receive(Transfer& transfer, void* data, std::size_t bytes) = 0;
  // Returns whether it has succeeded. If so, it must not be used again.
  virtual bool retire(const Transfer& transfer) = 0;
  // Why it has failed or may never end, or nothing.
  [[nodiscard]] virtual std::string fault_of(const Transfer& transfer) const = 0;

  // Returns whether anything happened.
  virtual bool progress() = 0;
  // Returns whether the caller may sleep until events() is readable, or must make progress first.
  virtual bool arm() = 0;
  [[nodiscard]] virtual int events() const = 0;

  // Waits for `seconds` at most until all that was sent is on its way without this process.
  virtual void flush(double seconds) = 0;
  // Abandons the transfers. Afterwards nothing touches their memory, and only name() and
  // connections() may be called.
  virtual void close(std::span<const Transfer> unfinished) noexcept = 0;

  // How many peers this rank has sent to. Any thread may ask at any time.
  [[nodiscard]] virtual int connections() const = 0;
};

struct WireOptions {
  Introduction self;
  Interface interface;
  bool interface_chosen = false;  // By the user.
  WaitLimits limits;
  // The key that this rank shares with another. It works from start() on.
  std::function<Key(int)> key_of;
};

// Defined with SHARDWIRE_WITH_UCX.
std::unique_ptr<Wire> make_ucx_wire(const WireOptions& options);
std::unique_ptr<Wire> make_tcp_wire(const WireOptions& options);

}  // namespace sw::net
