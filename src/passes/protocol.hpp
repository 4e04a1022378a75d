#pragma once

#include <deque>
#include <functional>
#include <variant>

#include "passes/records.hpp"

namespace sw {

// Makes one *course* out of the paths that ranks take through a model. Every rank runs the whole
// course, so all make the same gathers and reductions in the same order. It does no I/O: the
// driver asks for the next action, takes it, and reports what the other ranks said.
//
// A course begins as the record of earlier passes. A rank advances along it without asking as far
// as its own path leads. Where it needs something else, it *bids*. The call of a rank that has gone
// on overrules a bid, and the bidder then follows. Once all ranks bid, they change the course
// alike. They also bid to end a pass, and to begin one that is not the expected one.
class Protocol {
 public:
  // What the caller of a rank is waiting for. Plain bytes that cross processes, as a bid is.
  struct Request {
    enum class Kind : std::uint64_t {
      none,
      serve,  // It has been overruled outside a pass, and takes part in one round or pass.
      pause,  // It takes part in passes until no rank wants one that isn't backward.
      begin,
      visit,
      rest,  // It takes part in its pass until no rank needs more of it for now.
      end
    };
    Kind kind = Kind::none;
    Opening opening{};
    Visit visit{};

    bool operator==(const Request&) const = default;
  };

  struct Bid {
    Request request;
    std::uint64_t position = 0;  // The steps that its rank has taken of this course.
    std::uint64_t inside = 0;    // A bit for each open entry that its caller needs.
    std::uint64_t path = 0;      // A digest of its caller's path, once that has ended.
  };

  struct Done {};
  // `own` says that the caller makes the pass. Otherwise the rank only serves it.
  struct Begin {
    Opening opening;
    bool own = false;
    bool unasked = false;  // No other rank is known to begin it.
  };
  struct End {
    Opening opening;
    bool own = false;
    Path all;  // The visits of every rank.
  };
  // Exchange path() with every rank, and call shared().
  struct Share {};
  // A Visit is the course's next step. For a Bid, call met() or overruled().
  using Action = std::variant<Done, Begin, Visit, End, Bid, Share>;

  // Whether a unit is whole on this rank, or on its way.
  using Present = std::function<bool(Id unit)>;

  // `gathered` is false for each unit that is resident.
  explicit Protocol(std::vector<bool> gathered) : gathered_(std::move(gathered)) {}

  // Take actions until Done after each request. An exit is for one of entries().
  void request(const Request& request);
  Action next(const Present& present);

  void met(std::span<const Bid> bids);
  // Another rank has made the course's next call. Follow it, until called().
  void overruled();
  // The last action has made a call.
  void called() { following_ = false; }
  void shared(std::span<const Path> paths);

  // The pass that is under way, if there is one.
  [[nodiscard]] const std::optional<Opening>& opening() const { return opening_; }
  [[nodiscard]] const std::optional<Opening>& expected() const { return records_.expected(); }
  [[nodiscard]] const Path& path() const { return path_; }
  // What the caller is inside, oldest first.
  [[nodiscard]] const Path& entries() const { return inside_; }
  // Whether the course has paths that differ, and will enter the unit again for gradients.
  [[nodiscard]] bool returns_to(Id unit) const;
  // The next units that the course is expected to gather, up to `count`, and on into backward.
  [[nodiscard]] std::vector<Id> upcoming(std::size_t count) const;

 private:
  [[nodiscard]] bool needs_gather(const Visit& visit) const {
    return visit.enters != 0 && gathered_[visit.unit];
  }
  // Whether the course is where the caller's visit has taken it.
  [[nodiscard]] bool has_arrived() const;
  // How many steps this rank may take unasked to get there, or 0 if it may not.
  [[nodiscard]] std::size_t steps_to_visit(const Present& present) const;
  [[nodiscard]] Bid bid() const;
  std::optional<Action> step();
  Begin begin(const Opening& opening);
  void take_up_record(std::span<const Visit> visits);
  void choose_pass(std::span<const Bid> bids);
  void change_course(std::span<const Bid> bids);
  void bring_forward(std::span<const Visit> wanted);

  std::vector<bool> gathered_;

  // These are the same on all ranks that are at one position.
  Records records_;
  std::optional<Opening> opening_;
  std::uint64_t position_ = 0;
  std::deque<Visit> ahead_;
  Path open_;  // The course's entries that it has not left, oldest first.
  // The gathers in a row that were not on the record, and whether the next entry is another.
  std::size_t detours_ = 0;
  bool detour_next_ = false;
  bool into_backward_ = false;  // Whether backward is expected after the course.

  Request request_;
  bool own_ = false;
  Path path_;
  Path inside_;
  // The rank bids for every visit that is not the next one. While ranks take one path, the course
  // is then exactly that path, so units close as they do when nothing is gathered.
  bool exact_ = false;
  bool following_ = false;
  std::size_t steps_due_ = 0;
  std::optional<Action> decided_;
};

}  // namespace sw
