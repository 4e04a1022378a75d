#include <algorithm>
#include <cstring>
#include <vector>

#include "comm/transports/net/algorithms.hpp"

namespace sw::net {
namespace {

// Every rank gets every block, so both one block and their total must be small.
constexpr std::size_t kMaxBlockBytes = std::size_t{16} << 10;
constexpr std::size_t kMaxTotalBytes = std::size_t{4} << 20;
constexpr std::size_t kElementAlignment = 8;

struct Header {
  Signature signature;
  Precedence contest;  // The highest of the calls that its rank knows to differ, if any do.
};
constexpr std::size_t kHeaderBytes = sizeof(Header);

// The bytes that a move's source takes in a block, which are the same for all ranks.
std::size_t room_for(const Move& move) {
  const std::size_t pieces = move.scatters ? move.size : 1;
  return round_up(move.longest * move.element * pieces, kElementAlignment);
}

void copy_bytes(const void* source, void* destination, std::size_t bytes) {
  if (bytes > 0) std::memcpy(destination, source, bytes);
}

// Turns each rank's source into its piece for this one, and copies those that are not combined.
void take_pieces(const Move& move, std::vector<const void*>& sources) {
  for (int giver = 0; giver < move.size; ++giver) {
    sources[giver] =
        static_cast<const std::byte*>(sources[giver]) + move.origin(giver) * move.element;
    const Piece piece = move.takes(giver);
    if (move.reduces || piece.count == 0) continue;
    copy_bytes(sources[giver], move.result + piece.begin * move.element,
               piece.count * move.element);
  }
}

}  // namespace

BruckAllGather::BruckAllGather(const Roster& roster, SumOrder order)
    : machines_(roster.machine_numbers()),
      spread_(roster.local_size() < roster.size()),
      order_(order),
      max_block_bytes_(std::min(kMaxBlockBytes, kMaxTotalBytes / roster.size())),
      blocks_(kHeaderBytes + max_block_bytes_ * roster.size()),
      inbox_(kHeaderBytes + max_block_bytes_ * (roster.size() / 2)) {}

bool BruckAllGather::run(Exchange& exchange, Workers& workers) {
  const int rank = exchange.rank();
  const int size = exchange.size();
  const Call& call = exchange.call();
  std::size_t block_bytes = 0;
  for (const Collective& collective : call.group) {
    block_bytes += std::min(room_for(lower(collective, rank, size)), max_block_bytes_ + 1);
  }
  // A block reaches every machine, which is waste if only a team takes it.
  const bool in_teams = !call.group.empty() && call.group.front().teams;
  const bool small = block_bytes <= max_block_bytes_ && !(in_teams && spread_);

  std::memset(blocks_.data(), 0, kHeaderBytes + (small ? block_bytes : 0));
  (new (blocks_.data()) Header{})->signature.assign(call.signature);
  if (!small) {
    circulate(exchange, 0);
    return contest().has_value();
  }

  std::byte* place = blocks_.data() + kHeaderBytes;
  for (const Collective& collective : call.group) {
    const Move move = lower(collective, rank, size);
    copy_bytes(move.source, place, move.source_count() * move.element);
    place += room_for(move);
  }
  circulate(exchange, block_bytes);
  if (contest()) return true;

  place = blocks_.data() + kHeaderBytes;
  std::vector<const void*> sources;
  for (const Collective& collective : call.group) {
    const Move move = lower(collective, rank, size);
    sources.resize(move.size);
    for (int peer = 0; peer < move.size; ++peer) {
      sources[peer] = place + (move.rank_of(peer) - rank + size) % size * block_bytes;
    }
    take_pieces(move, sources);
    if (move.reduces) reduce(move, sources, workers);
    place += room_for(move);
  }
  return true;
}

void BruckAllGather::reduce(const Move& move, std::span<const void* const> sources,
                            Workers& workers) const {
  const std::size_t count = move.result_count();
  const auto groups =
      order_ == SumOrder::machine ? std::optional(MachineGroups(move, machines_)) : std::nullopt;
  if (!groups || !groups->sums_apart(order_)) {
    return workers.reduce(move.reduction(sources, move.result, count));
  }
  const std::size_t bytes = count * size_of(partial_type(move.collective->type));
  std::vector<std::byte> room(bytes * groups->count());
  std::vector<const void*> partial_sums;
  for (int machine = 0; machine < groups->count(); ++machine) {
    std::vector<const void*> terms;
    for (const int giver : groups->ranks_on(machine)) terms.push_back(sources[giver]);
    std::byte* sum = room.data() + machine * bytes;
    workers.reduce(reduction(move, SumKind::partial, terms, sum, count));
    partial_sums.push_back(sum);
  }
  workers.reduce(reduction(move, SumKind::of_partial_sums, partial_sums, move.result, count));
}

std::optional<Precedence> BruckAllGather::contest() const {
  const Precedence& highest = reinterpret_cast<const Header*>(blocks_.data())->contest;
  return highest.level == Precedence::Level::none ? std::nullopt : std::optional(highest);
}

// A rank starts a round only if all that it has heard so far matches or contests its own call, and
// passes a contest on. So one that gets through the last round with no contest knows that every
// rank matches. The inbox holds the largest message that any call could bring.
void BruckAllGather::circulate(Exchange& exchange, std::size_t block_bytes) {
  const int rank = exchange.rank();
  const int size = exchange.size();
  Transfers& transfers = exchange.transfers();
  Header& mine = *reinterpret_cast<Header*>(blocks_.data());
  for (int held = 1; held < size; held *= 2) {
    const std::size_t bytes = std::min(held, size - held) * block_bytes;
    const int source = (rank + held) % size;
    transfers.receive(source, Phase::bruck, inbox_.data(), inbox_.size());
    const Ticket arrival = transfers.ticket();
    transfers.send((rank - held + size) % size, Phase::bruck, blocks_.data(), kHeaderBytes + bytes);
    exchange.wait(arrival);

    Header theirs{};
    std::memcpy(&theirs, inbox_.data(), kHeaderBytes);
    if (!mine.signature.matches(theirs.signature)) {
      if (!mine.signature.contests(theirs.signature)) exchange.compare(source, theirs.signature);
      theirs.contest = theirs.contest.or_higher(mine.signature.precedence)
                           .or_higher(theirs.signature.precedence);
    }
    if (theirs.contest.level > mine.contest.level) {
      exchange.wait(transfers.ticket());  // The wire may still be reading the header.
      mine.contest = theirs.contest;
    }
    copy_bytes(inbox_.data() + kHeaderBytes, blocks_.data() + kHeaderBytes + held * block_bytes,
               bytes);
  }
  exchange.all_arrived();
  exchange.wait(transfers.ticket());
}

}  // namespace sw::net
