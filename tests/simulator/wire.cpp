#include "simulator/wire.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <set>
#include <span>
#include <string>

#include "kernels/element.hpp"
#include "simulator/memory.hpp"

namespace sw::sim {
namespace {

constexpr std::size_t kSlotBytes = std::size_t{1} << 20;
constexpr std::size_t kPipeBytes = std::size_t{1} << 18;

struct Id {
  pid_t process;
  int file;
  ino_t inode;
};

template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  if (op == ncclMin) return std::min(a, b);
  if (op == ncclMax) return std::max(a, b);
  if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    const std::uint64_t x = static_cast<Unsigned>(a);
    const std::uint64_t y = static_cast<Unsigned>(b);
    return static_cast<T>(op == ncclProd ? x * y : x + y);
  } else {
    return op == ncclProd ? a * b : a + b;
  }
}

template <class T>
void fold(ncclRedOp_t op, void* total, const void* next, std::size_t count) {
  std::transform(static_cast<T*>(total), static_cast<T*>(total) + count,
                 static_cast<const T*>(next), static_cast<T*>(total),
                 [op](T a, T b) { return combine(op, a, b); });
}

// As in a ring, a 16-bit sum is rounded at every hop.
template <DType kType>
void fold_16(ncclRedOp_t op, void* total, const void* next, std::size_t count) {
  using Format = element::Format<kType>;
  auto* bits = static_cast<std::uint16_t*>(total);
  std::transform(bits, bits + count, static_cast<const std::uint16_t*>(next), bits,
                 [op](std::uint16_t a, std::uint16_t b) {
                   return Format::round(combine(op, Format::widen(a), Format::widen(b)));
                 });
}

auto folder(ncclDataType_t type) {
  if (type == ncclFloat16) return fold_16<DType::float16>;
  if (type == ncclBfloat16) return fold_16<DType::bfloat16>;
  if (type == ncclFloat32) return fold<float>;
  if (type == ncclFloat64) return fold<double>;
  if (type == ncclInt8) return fold<std::int8_t>;
  if (type == ncclInt32) return fold<std::int32_t>;
  if (type == ncclUint32) return fold<std::uint32_t>;
  if (type == ncclUint64) return fold<std::uint64_t>;
  return type == ncclInt64 ? fold<std::int64_t> : fold<std::uint8_t>;
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  if (type == ncclInt8 || type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  if (type == ncclFloat32 || type == ncclInt32 || type == ncclUint32) return 4;
  if (type == ncclFloat64 || type == ncclInt64 || type == ncclUint64) return 8;
  violation("this NCCL type is not modelled");
}

struct Wire::Slot {
  Shape shape;
  alignas(64) std::array<std::byte, kSlotBytes> data;
};

// Two slots suffice: a rank posts round n + 2 after all have posted n + 1, and so have read n.
struct Wire::RankStatus {
  std::atomic<std::uint32_t> stage;
  std::atomic<std::uint32_t> algorithms;  // A bit for each that it has offered to connect.
  std::atomic<std::uint64_t> posted;
  std::atomic<std::size_t> windows;
  std::array<std::pair<std::size_t, std::size_t>, 2> offers;  // Of the last two windows.
  pid_t process;
  std::size_t place;
  std::array<Slot, 2> slots;
};

// It holds one piece of a message from one rank to another. The counts are of pieces.
struct Wire::Pipe {
  std::atomic<std::uint32_t> offers;  // A bit for each end that has offered to connect.
  std::atomic<std::uint64_t> posted;
  std::atomic<std::uint64_t> taken;
  std::atomic<std::uint64_t> wanted;
  std::size_t message_bytes;
  std::array<std::byte, kPipeBytes> data;
};

struct Wire::Shared {
  std::atomic<std::uint32_t> futex;
  std::array<RankStatus, kMaxRanks> statuses;
  std::array<std::array<Pipe, kMaxRanks>, kMaxRanks> pipes;
};

ncclUniqueId Wire::make_id() {
  const int file = memfd_create("simulated-nccl", MFD_CLOEXEC);
  struct stat status {};
  if (file < 0 || ftruncate(file, sizeof(Shared)) != 0 || fstat(file, &status) != 0) {
    violation("no shared memory for NCCL");
  }
  const Id id{getpid(), file, status.st_ino};
  ncclUniqueId result{};
  std::memcpy(&result, &id, sizeof id);
  return result;
}

std::shared_ptr<Wire> Wire::join(const ncclUniqueId& unique_id, int rank, int size, int device) {
  Id id{};
  std::memcpy(&id, &unique_id, sizeof id);
  const std::string path = "/proc/" + std::to_string(id.process) + "/fd/" + std::to_string(id.file);
  struct stat status {};
  if (size > kMaxRanks || stat(path.c_str(), &status) != 0 || status.st_ino != id.inode) return {};
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* mapping = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (mapping == MAP_FAILED) return {};

  const int kept = rank == 0 && id.process == getpid() ? id.file : -1;
  std::shared_ptr<Wire> wire(new Wire(static_cast<Shared*>(mapping), kept, rank, size));
  const char* host = std::getenv("NCCL_HOSTID");
  wire->status(rank).place = std::hash<std::string>()(host != nullptr ? host : "") + device;
  wire->status(rank).process = getpid();
  wire->reach(joined);
  return wire;
}

Wire::~Wire() {
  munmap(shared_, sizeof(Shared));
  if (file_ >= 0) close(file_);
}

Wire::RankStatus& Wire::status(int rank) const { return shared_->statuses.at(rank); }
Wire::Slot& Wire::slot(int rank) const { return status(rank).slots.at(round_ % 2); }
Wire::Pipe& Wire::pipe(std::pair<int, int> ends) const {
  return shared_->pipes.at(ends.first).at(ends.second);
}

void Wire::reach(Stage stage) {
  if (status(rank_).stage.exchange(stage) != stage) wake_all();
}

bool Wire::all_reached(Stage stage) const {
  return std::all_of(&status(0), &status(0) + size_,
                     [&](const RankStatus& s) { return s.stage >= stage; });
}

bool Wire::connect(Algorithm algorithm) {
  const std::uint32_t bit = 1U << static_cast<unsigned>(algorithm);
  if ((status(rank_).algorithms.fetch_or(bit) & bit) == 0) wake_all();
  return std::all_of(&status(0), &status(0) + size_,
                     [&](const RankStatus& s) { return (s.algorithms & bit) != 0; });
}

bool Wire::connect(const Message& message) {
  const std::uint32_t bit = message.sends ? 1U : 2U;
  const std::uint32_t before = pipe(message.ends(rank_)).offers.fetch_or(bit);
  return (before | bit) == 3U;
}

bool Wire::offer_window(std::size_t number, std::size_t place, std::size_t bytes) {
  const std::pair offer(place, bytes);
  if (status(rank_).windows < number) {
    status(rank_).offers.at(number % 2) = offer;
    status(rank_).windows = number;
    wake_all();
  }
  for (int rank = 0; rank < size_; ++rank) {
    if (status(rank).windows < number) return false;
    if (status(rank).offers.at(number % 2) != offer) {
      violation("ranks differ in a window's size, or in the windows that are open beside it");
    }
  }
  return true;
}

bool Wire::others_remain() const {
  return std::any_of(&status(0), &status(0) + size_, [](const RankStatus& s) {
    std::size_t pages = 0;  // A zombie has none.
    if (s.stage == joined) {
      std::ifstream("/proc/" + std::to_string(s.process) + "/statm") >> pages;
    }
    return pages > 0;
  });
}

int Wire::twin() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && status(rank).place == status(rank_).place) return rank;
  }
  return -1;
}

bool Wire::others_wait() const {
  for (int peer = 0; peer < size_; ++peer) {
    const Pipe& in = pipe({peer, rank_});
    const Pipe& out = pipe({rank_, peer});
    if (status(peer).posted > status(rank_).posted) return true;
    if (in.posted > in.taken || out.wanted > out.posted) return true;
  }
  return false;
}

bool Wire::advance(Transfer& transfer) {
  const Shape& shape = transfer.shape;
  const std::size_t width = size_of(shape.type);
  const std::size_t total = shape.count * (shape.kind == Kind::reduce_scatter ? size_ : 1);
  while (transfer.done < total) {
    const std::size_t count = std::min(total - transfer.done, kSlotBytes / width);
    if (!transfer.posted) {
      slot(rank_).shape = shape;
      if (shape.kind != Kind::broadcast || shape.root == rank_) {
        std::memcpy(slot(rank_).data.data(),
                    static_cast<const std::byte*>(transfer.send) + transfer.done * width,
                    count * width);
      }
      if (shape.op == ncclAvg) {  // NCCL scales each term, and then sums.
        for (float& term : std::span(reinterpret_cast<float*>(slot(rank_).data.data()), count)) {
          term *= 1.0F / static_cast<float>(size_);
        }
      }
      status(rank_).posted = round_ + 1;
      transfer.posted = true;
      if (size_ > 1) wake_all();
    }
    for (int rank = 0; rank < size_; ++rank) {
      if (status(rank).posted <= round_ || slot(rank).shape != shape) return false;
    }
    consume(transfer, count);
    ++round_;
    transfer.done += count;
    transfer.posted = false;
  }
  return true;
}

// Returns whether this rank has changed the pipe.
bool Wire::move_piece(Message& message) {
  Pipe& line = pipe(message.ends(rank_));
  const bool full = line.posted > line.taken;
  const std::size_t bytes = std::min(message.bytes - message.done, kPipeBytes);
  std::byte* piece = static_cast<std::byte*>(message.data) + message.done;
  if (message.sends) {
    if (full) return false;
    line.message_bytes = message.bytes;
    std::copy_n(piece, bytes, line.data.data());
    ++line.posted;
  } else {
    if (!full) return line.wanted.exchange(line.taken + 1) <= line.taken;
    if (line.message_bytes != message.bytes) return false;
    std::copy_n(line.data.data(), bytes, piece);
    ++line.taken;
  }
  message.done += bytes;
  message.moved = message.done == message.bytes;
  return true;
}

bool Wire::advance(std::vector<Message>& messages) {
  for (bool changed = true; changed;) {
    changed = false;
    std::set<std::pair<bool, int>> busy;  // Messages of one direction and peer take turns.
    for (auto message = messages.begin(); message != messages.end();) {
      const std::pair turn(message->sends, message->peer);
      if (!busy.contains(turn) && !message->moved) changed |= move_piece(*message);
      const Pipe& line = pipe(message->ends(rank_));
      if (message->moved && (!message->sends || message->buffered || line.taken == line.posted)) {
        message = messages.erase(message);
      } else {
        busy.insert(turn);
        ++message;
      }
    }
    if (changed) wake_all();
  }
  return messages.empty();
}

// The slots hold the elements [transfer.done, transfer.done + count) of each rank's `send`.
void Wire::consume(const Transfer& transfer, std::size_t count) const {
  const Shape& shape = transfer.shape;
  const std::size_t width = size_of(shape.type);
  const auto recv = [&](std::size_t i) {
    return static_cast<std::byte*>(transfer.recv) + i * width;
  };
  if (shape.kind == Kind::broadcast) {
    std::memcpy(recv(transfer.done), slot(shape.root).data.data(), count * width);
    return;
  }
  if (shape.kind == Kind::all_gather) {
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(recv(rank * shape.count + transfer.done), slot(rank).data.data(), count * width);
    }
    return;
  }
  if (shape.kind == Kind::reduce && shape.root != rank_) return;

  const std::size_t first = shape.kind == Kind::reduce_scatter ? rank_ * shape.count : 0;
  const std::size_t begin = std::max(first, transfer.done);
  const std::size_t end = std::min(first + shape.count, transfer.done + count);
  if (begin >= end) return;
  // A ring's sum starts after the rank where it ends, so it is not in rank order. The other
  // algorithms start elsewhere.
  const int last = (shape.kind == Kind::all_reduce ? 0 : rank_) + size_ +
                   static_cast<int>(shape.algorithm) - static_cast<int>(Algorithm::ring);
  const auto part = [&](int hop) {
    return slot((last + 1 + hop) % size_).data.data() + (begin - transfer.done) * width;
  };
  std::memcpy(recv(begin - first), part(0), (end - begin) * width);
  for (int hop = 1; hop < size_; ++hop) {
    folder(shape.type)(shape.op, recv(begin - first), part(hop), end - begin);
  }
}

std::uint32_t Wire::futex() const { return shared_->futex; }

void Wire::wake_all() {
  ++shared_->futex;
  syscall(SYS_futex, &shared_->futex, FUTEX_WAKE, INT_MAX);
}

void Wire::sleep(std::uint32_t seen, int milliseconds) const {
  const timespec timeout{0, milliseconds * 1'000'000L};
  syscall(SYS_futex, &shared_->futex, FUTEX_WAIT, seen, &timeout);
}

}  // namespace sw::sim
