// How a communicator numbers its calls and messages, and gets them to the transports in stream
// order.
#include <optional>

#include "comm/calls/counts.hpp"
#include "comm/communicator_state.hpp"

namespace sw {
namespace {

// If a stream drops its work, peers and later calls would wait for it for ever.
HostStream::Dropped poisoner(const std::shared_ptr<Channel>& channel) {
  return [channel](const Error& error) { channel->health().poison(error); };
}

void enqueue_call(HostStream& stream, const std::shared_ptr<Channel>& channel, std::uint64_t ticket,
                  const Call& call, bool moves_data) {
  stream.enqueue(
      [channel, ticket, moves_data, signature = call.signature, advice = call.advice,
       group = std::vector(call.group.begin(), call.group.end())] {
        channel->run(ticket, {signature, group, advice, true}, moves_data);
      },
      poisoner(channel));
}

void enqueue_messages(HostStream& stream, const std::shared_ptr<Channel>& channel,
                      std::vector<SignedMessage> messages) {
  stream.enqueue([channel, queued = std::move(messages)] { channel->run(queued, true); },
                 poisoner(channel));
}

std::string describe_all(std::span<const SignedMessage> messages) {
  const SignedMessage& first = messages.front();
  return cat(describe(first.signature), first.sends ? " to rank " : " from rank ", first.peer,
             messages.size() > 1 ? cat(" and ", messages.size() - 1, " more") : "");
}

// A rank writes into a peer's window at its own offset, so the offsets belong to the signature.
std::optional<Label> with_places(const Label& label, std::span<const Collective> group,
                                 DeviceTransport* transport) {
  const std::string places = transport != nullptr ? transport->places_in_windows(group) : "";
  if (places.empty()) return std::nullopt;
  return Label{label.subject + places,
               "with windows, ranks must both gather and release the same units in the same order; "
               "SHARDWIRE_NCCL_REGISTER=1 uses none",
               label.precedence};
}

}  // namespace

Signature Communicator::State::sign_call(std::span<const Collective> group,
                                         const Label& label) const {
  Signature signature = sign(group, label);
  signature.precedence = precedence.or_higher(label.precedence);
  const auto level = static_cast<std::uint64_t>(signature.precedence.level);
  signature.digest += (level << 32U) + signature.precedence.model;
  return signature;
}

std::uint64_t Communicator::State::admit(Signature& signature, std::span<const Collective> group,
                                         bool control) {
  check();
  signature.number = bump(calls);
  channel->health().remember(signature);
  traffic.count(group, membership.rank, membership.size, control);
  return bump(tickets) - 1;
}

std::optional<Precedence> Communicator::State::run_now(std::span<const Collective> group,
                                                       const Label& label, bool control) {
  std::unique_lock lock(submit_mutex);
  Signature signature = sign_call(group, label);
  const std::uint64_t ticket = admit(signature, group, control);
  lock.unlock();
  std::optional<trace::ThreadRange> range;
  if (trace::Timeline* timeline = membership.device.timeline.get()) {
    range.emplace(timeline, control ? "wait" : "collective", describe(signature));
  }
  const auto winner = channel->run(ticket, {signature, group, label.advice});
  if (winner) --calls;
  return winner;
}

void Communicator::submit(std::span<const Collective> group, Stream& stream, const Label& label) {
  State& state = *state_;
  if (stream.runs_inline()) {
    state.run_now(group, label, false);
    return;
  }
  const std::lock_guard lock(state.submit_mutex);
  const std::optional<Label> placed = with_places(label, group, state.device_transport.get());
  const Label& full = placed ? *placed : label;
  Signature signature = state.sign_call(group, full);
  const std::uint64_t ticket = state.admit(signature, group, false);
  try {
    std::optional<StreamRange> range;
    if (state.membership.device.timeline || state.device_transport) {
      range.emplace(stream, "collective", describe(signature));
    }
    const Call call{signature, group, full.advice};
    if (state.device_transport) {
      // The signatures' check is queued first, because a mismatch may make enqueue() block.
      const auto compared = has_counts_by_pair(group) ? group : std::span<const Collective>();
      enqueue_call(*state.checker, state.channel, ticket, {signature, compared, full.advice},
                   false);
      state.device_transport->enqueue(call, stream);
    } else {
      enqueue_call(HostStream::of(stream), state.channel, ticket, call, true);
    }
  } catch (...) {
    state.channel->health().raise(current_error());
  }
}

void Communicator::refuse(const std::string& reason) noexcept {
  Signature refusal = sign_refusal(reason);
  const std::lock_guard lock(state_->submit_mutex);
  refusal.number = bump(state_->calls);
  state_->channel->health().remember(refusal);
  state_->channel->with_transport([&](HostTransport& host) { host.announce_refusal(refusal); });
}

void Communicator::State::number(Signature& signature, const Message& message) {
  signature.number = ++lanes[message.lane()].messages;
  signature.sender = static_cast<std::int16_t>(message.sends ? membership.rank : message.peer);
  signature.receiver = static_cast<std::int16_t>(message.sends ? message.peer : membership.rank);
  channel->health().remember(signature);
}

std::vector<SignedMessage> Communicator::State::admit(std::span<const Message> messages) {
  check();
  std::vector<SignedMessage> admitted(messages.begin(), messages.end());
  for (SignedMessage& message : admitted) {
    message.ticket = lanes[message.lane()].tickets++;
    message.turn = &channel->turn_of(message.lane());
    number(message.signature, message);
    traffic.count(message);
  }
  bump(message_tickets, messages.size());
  return admitted;
}

void Communicator::submit_messages(std::span<const Message> messages, Stream& stream) {
  if (messages.empty()) return;
  State& state = *state_;
  std::unique_lock lock(state.submit_mutex);
  std::vector<SignedMessage> admitted = state.admit(messages);
  try {
    std::optional<StreamRange> range;
    if (state.membership.device.timeline || state.device_transport) {
      range.emplace(stream, "collective", describe_all(admitted));
    }
    if (state.device_transport) {
      const Signature first = admitted.front().signature;
      for (SignedMessage& message : admitted) message.count = 0;
      enqueue_messages(*state.checker, state.channel, std::move(admitted));
      state.device_transport->enqueue(messages, first, stream);
    } else if (stream.runs_inline()) {
      lock.unlock();
      state.channel->run(admitted, false);
    } else {
      enqueue_messages(HostStream::of(stream), state.channel, std::move(admitted));
    }
  } catch (...) {
    state.channel->health().raise(current_error());
  }
}

void Communicator::refuse(const std::string& reason, const Message& message) noexcept {
  if (message.peer < 0 || message.peer >= size() || message.peer == rank()) return;
  Signature refusal = sign_refusal(reason);
  const std::lock_guard lock(state_->submit_mutex);
  state_->number(refusal, message);
  state_->channel->with_transport([&](HostTransport& host) { host.announce_refusal(refusal); });
}

}  // namespace sw
