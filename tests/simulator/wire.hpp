// What joins the ranks of a simulated NCCL communicator: memory that their processes share.
#pragma once

#include <nccl.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace sw::sim {

enum class Kind { all_gather, reduce_scatter, all_reduce, broadcast, reduce };

// Each has connections of its own, and its own order of additions.
enum class Algorithm { tree, ring, nvls, symmetric, copy_engine };

// Ranks whose shapes differ wait for ever, which is the kindest thing that real NCCL does.
struct Shape {
  Kind kind{};
  std::size_t count = 0;
  ncclDataType_t type{};
  ncclRedOp_t op{};
  int root = 0;
  std::size_t group_size = 0;
  bool registered = false;
  Algorithm algorithm{};
  // Where `send` and `recv` lie, if both are in windows.
  std::optional<std::pair<std::size_t, std::size_t>> places{};
  bool operator==(const Shape&) const = default;
};

struct Transfer {
  Shape shape;
  const void* send = nullptr;
  void* recv = nullptr;
  std::size_t done = 0;  // Elements of the largest `send` that have been dealt with.
  bool posted = false;
};

// A send or a receive. NCCL compares no types, and a pair whose sizes differ waits for ever.
struct Message {
  bool sends = false;
  int peer = 0;
  void* data = nullptr;
  std::size_t bytes = 0;
  // A send may end as soon as NCCL's buffer holds its last piece, but nothing promises that.
  bool buffered = false;
  std::size_t done = 0;
  bool moved = false;  // Whether the last piece has been posted or taken.

  // The sender and the receiver, for a message of `rank`.
  [[nodiscard]] std::pair<int, int> ends(int rank) const {
    return sends ? std::pair(rank, peer) : std::pair(peer, rank);
  }
};

std::size_t size_of(ncclDataType_t type);

class Wire {
 public:
  static constexpr int kMaxRanks = 64;

  static ncclUniqueId make_id();
  // Null if the process that made `id` has gone.
  static std::shared_ptr<Wire> join(const ncclUniqueId& id, int rank, int size, int device);
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire();

  enum Stage : std::uint32_t { joined = 1, left = 2 };
  void reach(Stage stage);
  [[nodiscard]] bool all_reached(Stage stage) const;
  // Offers this rank's connections, and returns whether every rank has done so.
  bool connect(Algorithm algorithm);
  // Offers this rank's end of the message's pipe, and returns whether the peer has offered its own.
  bool connect(const Message& message);
  // Offers this rank's window of that number, and returns whether every rank has done so.
  bool offer_window(std::size_t number, std::size_t place, std::size_t bytes);
  // Whether another rank has joined, and has neither left nor exited.
  [[nodiscard]] bool others_remain() const;
  // Another rank with this one's GPU and NCCL_HOSTID, or -1.
  [[nodiscard]] int twin() const;

  // Takes it as far as the other ranks allow, and returns whether it has ended.
  bool advance(Transfer& transfer);
  // Likewise for a group's messages, which proceed together. It removes those that have ended.
  bool advance(std::vector<Message>& messages);
  [[nodiscard]] bool others_wait() const;

  // wake_all() changes the futex whenever a rank has moved. sleep() lasts while it is `seen`.
  [[nodiscard]] std::uint32_t futex() const;
  void wake_all();
  void sleep(std::uint32_t seen, int milliseconds) const;

 private:
  struct Slot;
  struct RankStatus;
  struct Pipe;
  struct Shared;

  Wire(Shared* shared, int file, int rank, int size)
      : shared_(shared), file_(file), rank_(rank), size_(size) {}
  [[nodiscard]] RankStatus& status(int rank) const;
  [[nodiscard]] Slot& slot(int rank) const;
  [[nodiscard]] Pipe& pipe(std::pair<int, int> ends) const;
  bool move_piece(Message& message);
  void consume(const Transfer& transfer, std::size_t count) const;

  Shared* shared_;
  int file_;  // Open in the process that made the id.
  int rank_;
  int size_;
  std::uint64_t round_ = 0;  // Those that this rank has finished.
};

}  // namespace sw::sim
