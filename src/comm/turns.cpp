// How ranks that want different things of a communicator take turns. See calls/precedence.hpp.
#include "comm/communicator_state.hpp"

namespace sw {

std::uint64_t Communicator::calls() const { return state_->calls; }

void Communicator::set_precedence(Precedence precedence) {
  const std::lock_guard lock(state_->submit_mutex);
  state_->precedence = precedence;
}

std::optional<Precedence> Communicator::offer(const Collective& collective, const Label& label) {
  return state_->run_now({&collective, 1}, label, true);
}

void Communicator::set_server(std::uint32_t model, Server server) {
  const std::lock_guard lock(state_->submit_mutex);
  if (server) {
    state_->servers[model] = std::move(server);
  } else {
    state_->servers.erase(model);
  }
}

bool Communicator::offer_or_serve(const Collective& collective, Label label, Stream& stream) {
  label.precedence.level = Precedence::Level::idle;
  const std::optional<Precedence> winner = offer(collective, label);
  if (!winner) return true;
  std::unique_lock lock(state_->submit_mutex);
  const auto found = state_->servers.find(winner->model);
  const Server server = found == state_->servers.end() ? Server() : found->second;
  lock.unlock();
  if (!server) {
    state_->channel->health().raise(
        {SW_ERROR_MISMATCH, cat("rank ", rank(), " is at \"", label.subject,
                                "\", while another runs a model that it has destroyed")});
  }
  server(*winner, stream);
  return false;
}

void Communicator::join(const Label& label, Stream& stream) {
  while (!offer_or_serve({.kind = CollectiveKind::barrier}, label, stream)) {
  }
}

}  // namespace sw
