#include "comm/transports/tcp/incoming.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"

namespace sw::tcp {

std::uint64_t Incoming::receive(Phase phase, void* data, std::size_t room) {
  Sequence& sequence = sequences_[phase];
  if (sequence.early.empty()) {
    sequence.waiting.emplace_back(static_cast<std::byte*>(data), room);
  } else if (const Early& early = sequence.early.front(); accept(phase, early.bytes, room)) {
    const bool unfinished = in_data() && target_ == early.data.get();
    std::memcpy(data, early.data.get(), unfinished ? data_read_ : early.bytes);
    if (unfinished) {
      target_ = static_cast<std::byte*>(data);
      taken_ = true;
    } else {
      ++sequence.delivered;
    }
    sequence.early.pop_front();
  }
  return sequence.asked++;
}

bool Incoming::done(Phase phase, std::uint64_t number) const {
  return number < sequences_.at(phase).delivered;
}

// It reads once, so that a caller who waits for one chunk can ask for the next before that begins.
void Incoming::serve(std::span<std::byte> staging) {
  write_answers();
  if (!socket_) return;
  const bool direct = unread().size() >= staging.size();
  const std::span<std::byte> into = direct ? unread() : staging;
  const ssize_t got = recv(socket_.get(), into.data(), into.size(), 0);
  if (got > 0) {
    const auto bytes = static_cast<std::size_t>(got);
    direct ? advance(bytes) : consume(staging.first(bytes));
  } else if (got == 0 || !is_transient(errno)) {
    end(reason_for(got < 0 ? errno : 0));
  }
}

// The rest of the header, or else of the data.
std::span<std::byte> Incoming::unread() {
  if (in_data()) return {target_ + data_read_, header_.bytes - data_read_};
  return std::as_writable_bytes(std::span(&header_, 1)).subspan(header_read_);
}

void Incoming::consume(std::span<const std::byte> bytes) {
  while (!bytes.empty() && !garbled_) {
    const std::span<std::byte> into = unread();
    const std::size_t count = std::min(into.size(), bytes.size());
    std::memcpy(into.data(), bytes.data(), count);
    bytes = bytes.subspan(count);
    advance(count);
  }
}

void Incoming::advance(std::size_t bytes) {
  if (!in_data()) {
    header_read_ += bytes;
    if (in_data()) begin_message();
    return;
  }
  data_read_ += bytes;
  if (data_read_ < header_.bytes) return;
  if (taken_) ++sequences_.at(static_cast<Phase>(header_.phase)).delivered;
  header_read_ = 0;
}

void Incoming::begin_message() {
  const auto phase = static_cast<Phase>(header_.phase);
  const std::size_t bytes = header_.bytes;
  Sequence& sequence = sequences_[phase];
  data_read_ = 0;
  target_ = nullptr;
  taken_ = !sequence.waiting.empty();
  if (!taken_) {
    sequence.early.push_back({std::make_unique_for_overwrite<std::byte[]>(bytes), bytes});
    target_ = sequence.early.back().data.get();
  } else if (accept(phase, bytes, sequence.waiting.front().size())) {
    target_ = sequence.waiting.front().data();
    sequence.waiting.pop_front();
  }
}

// Returns whether a receive with that much room takes the message. Once one has not, none does, or
// later messages would be counted in its place.
bool Incoming::accept(Phase phase, std::size_t bytes, std::size_t room) {
  if (bytes > room) {
    garbled_ = true;
    end(cat("a message of ", bytes, " bytes came where ", room, " were expected"));
  }
  if (garbled_) return false;
  if (bytes >= net::kPacedBytes) {
    answers_ += static_cast<char>(phase);
    write_answers();
  }
  return true;
}

// A failure is left for recv() to find, after the messages that came before it.
void Incoming::write_answers() {
  if (answers_.empty()) return;
  const ssize_t sent = ::send(socket_.get(), answers_.data(), answers_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    answers_.erase(0, static_cast<std::size_t>(sent));
  } else if (!is_transient(errno)) {
    answers_.clear();
  }
}

void Incoming::end(std::string_view reason) {
  if (fault_.empty()) fault_ = cat("TCP: ", reason);
  socket_ = {};
}

pollfd Incoming::interest() const {
  return {socket_.get(), static_cast<short>(answers_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

}  // namespace sw::tcp
