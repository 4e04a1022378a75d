#include "comm/health/liveness.hpp"

#include <algorithm>
#include <cstring>

#include "base/thread.hpp"

namespace sw::net {
namespace {

// A refusal that is forgotten still ends in a mismatch, at the refusing rank's next call.
constexpr std::size_t kMaxRefusals = 256;
// How often the thread wakes while it has a neighbour to watch or pending connections to time out.
constexpr std::chrono::milliseconds kWakeInterval{250};
constexpr int kLinkStates = static_cast<int>(Link::State::garbled) + 1;

Frame signature_frame(FrameType type, int rank, const Signature& signature) {
  Signature used{};
  used.assign(signature);
  const std::string_view bytes(reinterpret_cast<const char*>(&used), sizeof used);
  return {type, FieldWriter().number(rank).text(bytes).bytes()};
}

Liveness::Refusal read_signature(const Frame& frame, int size) {
  FieldReader fields(frame.payload);
  Liveness::Refusal result{.rank = fields.index(size), .signature = {}};
  const std::string_view bytes = fields.text();
  std::memcpy(&result.signature, bytes.data(), std::min(bytes.size(), sizeof(Signature)));
  return result;
}

Frame failure_frame(FrameType type, const Error& error, std::uint64_t calls_ended) {
  return {type, write_failure(error, calls_ended)};
}

// The state `open` stands for a rank that left of its own accord.
Frame departure_frame(int rank, Link::State state, std::uint64_t last_call) {
  return {FrameType::departure,
          FieldWriter().number(rank).number(static_cast<int>(state)).number(last_call).bytes()};
}

}  // namespace

Liveness::Liveness(Health& health, std::vector<Link> links, std::shared_ptr<Listener> listener,
                   std::optional<Neighbour> neighbour)
    : health_(health),
      rank_(health.roster().rank),
      neighbour_(neighbour),
      links_(std::move(links)),
      listener_(std::move(listener)),
      thread_(start_thread("sw-liveness", [this] { watch(); })) {}

Liveness::~Liveness() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wakeup_.signal();
  thread_.join();
  listener_.reset();
  const Frame goodbye = departure_frame(rank_, Link::State::open, ended_);
  for (Link& link : links_) {
    link.send(goodbye.type, goodbye.payload);
    // Closing a socket that has unread bytes resets it, which may lose the goodbye.
    while (link.receive()) {
    }
  }
}

void Liveness::enter_call(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  entered_ = number;
}

void Liveness::end_call() {
  const std::lock_guard lock(mutex_);
  ended_ = entered_;
  if (held_failure_) health_.adopt(*held_failure_);
}

std::optional<Error> Liveness::held_failure() const {
  const std::lock_guard lock(mutex_);
  return held_failure_;
}

std::optional<Liveness::Departure> Liveness::death() const {
  const std::lock_guard lock(mutex_);
  return death_;
}

std::optional<int> Liveness::left_before(std::uint64_t number) const {
  const std::lock_guard lock(mutex_);
  if (leaver_ && leaver_->last_call < number) return leaver_->rank;
  return std::nullopt;
}

std::optional<Liveness::Refusal> Liveness::refusal_of(const Signature& made) const {
  const std::lock_guard lock(mutex_);
  return find_refusal(made);
}

std::optional<Liveness::Refusal> Liveness::find_refusal(const Signature& made) const {
  for (const Refusal& refusal : refusals_) {
    const Signature& refused = refusal.signature;
    if (refused.number == made.number && refused.sender == made.sender &&
        refused.receiver == made.receiver) {
      return refusal;
    }
  }
  return std::nullopt;
}

std::optional<Liveness::Departure> Liveness::departure_of(int rank) const {
  const std::lock_guard lock(mutex_);
  const auto found = departures_.find(rank);
  if (found == departures_.end()) return std::nullopt;
  return found->second;
}

void Liveness::inquire(int rank) {
  if (rank_ != 0) report({FrameType::inquiry, FieldWriter().number(rank).bytes()});
}

void Liveness::answer_inquiry(int from, int rank) {
  const auto found = departures_.find(rank);
  if (found == departures_.end()) return;
  const Link::State state = found->second.state;
  const Frame frame =
      departure_frame(rank, state, state == Link::State::open ? goodbyes_[rank] : 0);
  links_[from].send(frame.type, frame.payload);
}

void Liveness::announce_refusal(const Signature& refusal) {
  const Frame frame = signature_frame(FrameType::refused_call, rank_, refusal);
  {
    const std::lock_guard lock(mutex_);
    handle_refusal(frame);
  }
  if (rank_ != 0) report(frame);
}

void Liveness::spread(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(failed_, true)) return;
  const Frame frame = failure_frame(FrameType::failure, error, ended_);
  for (Link& link : links_) link.send(frame.type, frame.payload);
  wakeup_.signal();
}

bool Liveness::complain(const Error& error) {
  return report(failure_frame(FrameType::complaint, error, 0));
}

bool Liveness::report_overdue(const Signature& call) {
  return report(signature_frame(FrameType::overdue, rank_, call));
}

// Sends on the caller's thread, so that the news is out even if the process ends next.
bool Liveness::report(const Frame& frame) {
  const std::lock_guard lock(mutex_);
  if (rank_ == 0) {
    handle(0, frame);
  } else {
    links_[0].send(frame.type, frame.payload);
  }
  wakeup_.signal();
  return rank_ == 0 || links_[0].open();
}

void Liveness::watch() noexcept try {
  std::vector<pollfd> interests;
  std::unique_lock lock(mutex_);
  // The bootstrap may have left frames in the links' parsers, which poll would not report.
  for (int rank = 0; rank < std::ssize(links_); ++rank) read_link(rank);
  while (!stopping_) {
    interests.clear();
    for (const Link& link : links_) interests.push_back(link.interest());
    interests.push_back(wakeup_.interest());
    if (listener_) listener_->add_interests(interests);
    std::chrono::milliseconds limit = kNoLimit;
    if (neighbour_ || (listener_ && listener_->has_pending())) limit = kWakeInterval;
    if (roll_call_) limit = kPollInterval;

    lock.unlock();
    wait_for_any(interests, limit);
    wakeup_.clear();
    look_at_neighbour();
    lock.lock();

    for (int rank = 0; rank < std::ssize(links_); ++rank) {
      if (interests[rank].revents != 0) read_link(rank);
    }
    end_roll_call();
    // The address must be free for the next job as soon as this one is ending.
    if (death_ || leaver_ || failed_) listener_.reset();
    if (listener_) listener_->serve();
  }
} catch (...) {
  health_.poison(current_error());
}

void Liveness::look_at_neighbour() {
  if (!neighbour_ || !neighbour_->exiting()) return;
  report(departure_frame(neighbour_->rank, Link::State::closed, 0));
  neighbour_.reset();
}

void Liveness::read_link(int rank) {
  Link& link = links_[rank];
  while (link.open()) {
    if (const std::optional<Frame> frame = link.receive()) {
      handle(rank, *frame);
      continue;
    }
    if (!link.open()) handle_departure(rank, departure_frame(rank, link.state(), 0));
    return;
  }
}

void Liveness::handle(int from, const Frame& frame) {
  switch (frame.type) {
    case FrameType::failure:
      handle_failure(from, frame);
      break;
    case FrameType::complaint:
      handle_failure(0, {FrameType::failure, frame.payload});
      break;
    case FrameType::departure:
      handle_departure(from, frame);
      break;
    case FrameType::refused_call:
      handle_refusal(frame);
      break;
    case FrameType::overdue:
      start_roll_call(read_signature(frame, health_.roster().size()).signature);
      break;
    case FrameType::roll_call:
      links_[from].send(FrameType::present, FieldWriter().number(entered_).number(ended_).bytes());
      break;
    case FrameType::inquiry:
      answer_inquiry(from, FieldReader(frame.payload).index(health_.roster().size()));
      break;
    case FrameType::present:
      if (FieldReader fields(frame.payload); roll_call_) {
        roll_call_->record(from, {.entered = fields.number(), .ended = fields.number()});
      }
      break;
    default:
      fail(SW_ERROR_PEER, health_.roster().describe(from), " sent a frame that makes no sense");
  }
}

void Liveness::handle_failure(int from, const Frame& frame) {
  if (std::exchange(failed_, true)) return;
  // The failure is passed on before it is adopted, because this process may then exit.
  pass_on(frame, from);
  FieldReader fields(frame.payload);
  const std::uint64_t calls_ended = fields.number();
  const Error error = read_error(fields.text());
  if (ended_ < entered_ && entered_ <= calls_ended) {
    held_failure_ = error;
  } else {
    health_.adopt(error);
  }
}

// Rank 0 passes on only the first death, and a goodbye with an earlier last call than any before.
// Otherwise a job's end would cost it a frame for every pair of ranks.
void Liveness::handle_departure(int from, const Frame& frame) {
  FieldReader fields(frame.payload);
  const int rank = fields.index(health_.roster().size());
  const auto state = static_cast<Link::State>(fields.index(kLinkStates));
  const std::uint64_t last_call = fields.number();
  if (rank == from) {
    links_[from].close();
    if (state == Link::State::open) goodbyes_[rank] = last_call;
  } else if (rank_ == 0) {
    // A neighbour reports this death. The rank's own frames, such as a goodbye, take precedence.
    read_link(rank);
    if (!links_[rank].open()) return;
  }
  departures_.emplace(rank, Departure{rank, state});
  if (state != Link::State::open) {
    if (death_) return;
    death_ = {rank, state};
  } else {
    if (leaver_ && leaver_->last_call <= last_call) return;
    leaver_ = {rank, last_call};
  }
  pass_on(frame);
}

void Liveness::handle_refusal(const Frame& frame) {
  const Refusal refusal = read_signature(frame, health_.roster().size());
  if (find_refusal(refusal.signature)) return;
  refusals_.push_back(refusal);
  if (refusals_.size() > kMaxRefusals) refusals_.pop_front();
  pass_on(frame);
}

void Liveness::start_roll_call(const Signature& call) {
  if (roll_call_ || failed_ || rank_ != 0) return;
  roll_call_.emplace(call, health_.roster().size()).record(0, {entered_, ended_});
  pass_on({FrameType::roll_call, {}});
}

void Liveness::end_roll_call() {
  if (!roll_call_) return;
  for (const auto& [rank, last_call] : goodbyes_) roll_call_->record(rank, {last_call, last_call});
  if (!roll_call_->over()) return;
  const Error error = roll_call_->verdict(health_);
  roll_call_.reset();
  handle_failure(0, failure_frame(FrameType::failure, error, 0));
}

void Liveness::pass_on(const Frame& frame, int excepted) {
  for (int rank = 1; rank < std::ssize(links_); ++rank) {
    if (rank != excepted) links_[rank].send(frame.type, frame.payload);
  }
}

}  // namespace sw::net
