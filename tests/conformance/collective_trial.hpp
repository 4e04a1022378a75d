// One collective or message with its buffers, and its result as plain scalar arithmetic gives it.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <random>

#include "support/ranks.hpp"

namespace sw::test::collectives {

enum class Kind {
  all_gather,
  reduce_scatter,
  all_to_all,
  all_reduce,
  broadcast,
  reduce,
  gather,
  scatter,
  send,
  recv
};
inline constexpr std::array kCollectives{Kind::all_gather, Kind::reduce_scatter, Kind::all_to_all,
                                         Kind::all_reduce, Kind::broadcast,      Kind::reduce,
                                         Kind::gather,     Kind::scatter};
inline constexpr std::array kReductions{Kind::reduce_scatter, Kind::all_reduce, Kind::reduce};
inline constexpr sw_dtype kDtypes = SW_UINT64 + 1;

struct Shape {
  Kind kind;
  int64_t count;
  sw_dtype dtype = SW_FLOAT32;
  sw_op op = SW_SUM;
  int root = 0;  // Or a message's peer.
  // A buffer that this rank doesn't use is NULL, unless the call is in place or the seed is odd.
  bool in_place = false;
  // If not empty, the call is the uneven one. An all-to-all has a row of W for each sender.
  std::vector<int64_t> counts{};
  unsigned own_memory = 0;  // A bit for each rank that brings its own, on the host.
  bool fractions = false;   // Values whose sum depends on the order and on each rounding.
  unsigned seed = 0;
};

// The operations with which `kind` takes `dtype`. A kind that doesn't reduce has one.
std::vector<sw_op> ops_of(Kind kind, sw_dtype dtype);

// Every rank draws the same collective from the same generator.
Shape random_shape(std::mt19937& random, int ranks, double most);

class Trial {
 public:
  Trial(const Rank& self, Shape shape);

  sw_status run(sw_stream* stream = nullptr);
  sw_status add_to(sw_group* group);
  // Compares the result, and also the input and the margins, which must be as they were.
  void verify() const;
  // Puts the input back, and wipes the result.
  void reset();

 private:
  // Elements from the start of the memory.
  struct Span {
    size_t begin = 0;
    size_t count = 0;
    bool null = false;
  };

  void lay_out();
  void expect_result();
  // Expects `count` values at `position`, from that at index `first` on.
  void put(size_t position, size_t count, size_t first,
           const std::function<uint64_t(size_t)>& values);
  // Elements that go from one rank to another, and those before them in either rank's buffer.
  [[nodiscard]] size_t piece(int from, int to) const;
  [[nodiscard]] size_t sent_before(int from, int to) const;
  [[nodiscard]] size_t received_before(int from, int to) const;
  void* address(const Span& span);

  Rank self_;
  Shape shape_;
  std::vector<int64_t> send_counts_;  // Of an uneven all-to-all.
  std::vector<int64_t> recv_counts_;
  Span send_;
  Span recv_;
  std::vector<unsigned char> initial_;
  std::vector<unsigned char> expected_;
  std::vector<unsigned char> own_;
  std::unique_ptr<DeviceArray<unsigned char>> shared_;
};

// A sw_group and its calls.
class GroupTrial {
 public:
  explicit GroupTrial(const Rank& self, const std::vector<Shape>& shapes = {});

  void add(const Shape& shape) { ok(trials_.emplace_back(self_, shape).add_to(group_.get())); }
  sw_status run(sw_stream* stream = nullptr) { return sw_group_launch(group_.get(), stream); }
  void verify() const;
  void reset();

 private:
  Rank self_;
  std::deque<Trial> trials_;
  std::unique_ptr<sw_group, decltype(&sw_group_destroy)> group_{nullptr, sw_group_destroy};
};

using OwnedStream = std::unique_ptr<sw_stream, decltype(&sw_stream_destroy)>;
OwnedStream make_stream(sw_comm* comm);

// Runs a call, blocking, and verifies it.
void check(const Rank& self, const Shape& shape);

inline Shape message(Kind kind, int peer, int64_t count, unsigned seed = 0,
                     sw_dtype dtype = SW_FLOAT32, unsigned own_memory = 0) {
  return {kind, count, dtype, SW_SUM, peer, false, {}, own_memory, false, seed};
}

}  // namespace sw::test::collectives
