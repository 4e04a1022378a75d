#include "comm/transports/shm/links.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <deque>
#include <random>

#include "comm/transports/shm/control_block.hpp"
#include "comm/transports/shm/store_chooser.hpp"
#include "device/workers.hpp"

namespace sw::shm {
namespace {

// The receiver can start on this much while the sender copies the next.
constexpr std::size_t kStrideBytes = std::size_t{128} << 10U;
// Up to this size, a copy in the ring is quicker than waiting until the peer has read the original.
constexpr std::size_t kCopiedBytes = std::size_t{16} << 10U;
constexpr std::size_t kLinksOfPair = static_cast<std::size_t>(net::Phase::message) + 1;

// With many ranks the rings for data shrink, to bound what one rank can need.
std::size_t link_bytes_for(net::Phase phase, int ranks) {
  constexpr std::size_t kAllRings = std::size_t{8} << 20U;
  if (phase != net::Phase::chunk && phase != net::Phase::message) return 2 * kCopiedBytes;
  return std::clamp(std::bit_floor(kAllRings / ranks), kStrideBytes, 8 * kStrideBytes);
}

// Each transfer starts with this, on a line of the ring. Its bytes follow unless it has a location.
struct alignas(kLine) Preamble {
  std::uint64_t bytes = 0;
  SourceLocation source;
};

net::Address bell_address(std::uint64_t key) {
  return net::Address::local(cat("shardwire-bell-", key));
}

net::Socket datagram_socket() {
  return net::Socket(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

}  // namespace

struct alignas(kLinePair) Links::Status {
  Word armed;
  Word closed;
  std::uint64_t bell_key;
};

// Positions count the bytes that have ever passed through the ring.
struct Links::Ends {
  alignas(kLinePair) std::atomic<std::uint64_t> written;
  std::uint64_t ring_offset;
  alignas(kLinePair) std::atomic<std::uint64_t> read;
};

// This rank's end of one link.
struct Links::Link {
  struct Transfer {
    std::byte* data;
    std::size_t bytes;
    std::uint64_t awaited = 0;  // A send ends when the receiver has reached this position.
  };

  // The next stretch of a transfer with `left` bytes to go, which ends with the ring if not before.
  [[nodiscard]] std::size_t stride(std::size_t left, std::size_t room) const {
    return std::min({kStrideBytes, left, room, ring_bytes - place()});
  }
  [[nodiscard]] std::size_t place() const { return position & (ring_bytes - 1); }

  Ends& ends;
  int peer;  // Its place.
  bool sends;
  std::size_t ring_bytes;
  std::byte* ring = nullptr;  // The sender's.
  std::deque<Transfer> transfers{};
  std::uint64_t ended = 0;
  std::size_t written = 0;  // How many of `transfers` are wholly in the ring.
  std::uint64_t position = 0;
  // Of the transfer that is passing through the ring, once its preamble has.
  std::optional<std::size_t> bytes{};
  std::size_t done = 0;
};

Links::Links(const TransportContext& context, Bootstrap& bootstrap)
    : workers_(context.device.workers()) {
  const Roster& roster = context.health.roster();
  for (int rank = 0; rank < roster.size(); ++rank) {
    places_.push_back(roster.is_local(rank) ? count_++ : -1);
  }
  place_ = places_[roster.rank];
  const auto owner = static_cast<int>(std::ranges::find(places_, 0) - places_.begin());
  Descriptor file = local::share_file(
      bootstrap, roster.rank, roster.size(), context.health.limits(),
      [&] { return Arena::make_file(count_, control_bytes()); }, owner);
  agree_on(bootstrap, roster.size(), [&] {
    arena_ = std::make_shared<const Arena>(std::move(file), count_, control_bytes());
    heap_ = std::make_shared<Heap>(arena_, place_);
    control_ = Mapping(arena_->file(), 0, control_bytes(), true);
    arena_->take_pages(0, count_ * sizeof(Status));
    for (int place = 0; place < count_; ++place) views_.emplace_back(arena_, place);
    links_.resize(2 * kLinksOfPair * count_);

    std::random_device random;
    status(place_).bell_key = std::uint64_t{random()} << 32U | random();
    const net::Address address = bell_address(status(place_).bell_key);
    bell_ = datagram_socket();
    if (!bell_ || bind(bell_.get(), address.data(), address.size()) != 0) {
      fail_errno("can't make a Unix socket");
    }
  });
}

Links::~Links() { close(); }

std::size_t Links::control_bytes() const {
  return count_ * (sizeof(Status) + count_ * kLinksOfPair * sizeof(Ends));
}

Links::Status& Links::status(int place) const {
  return reinterpret_cast<Status*>(control_.data())[place];
}

Links::Ends& Links::ends(int sender, int receiver, net::Phase phase) const {
  auto* all = reinterpret_cast<Ends*>(control_.data() + count_ * sizeof(Status));
  const std::size_t pair = static_cast<std::size_t>(sender) * count_ + receiver;
  return all[pair * kLinksOfPair + static_cast<std::size_t>(phase)];
}

std::size_t Links::index_of(const net::Transfer& transfer) const {
  return 2 * (places_[transfer.peer] * kLinksOfPair + static_cast<std::size_t>(transfer.phase)) +
         (transfer.receiving ? 0 : 1);
}

void Links::start(net::Transfer& transfer, void* data, std::size_t bytes) {
  std::unique_ptr<Link>& link = links_[index_of(transfer)];
  if (!link) {
    const int peer = places_[transfer.peer];
    const bool sends = !transfer.receiving;
    Ends& shared = sends ? ends(place_, peer, transfer.phase) : ends(peer, place_, transfer.phase);
    arena_->take_pages(reinterpret_cast<std::byte*>(&shared) - control_.data(), sizeof shared);
    const std::size_t ring_bytes = link_bytes_for(transfer.phase, count_);
    const SharedRegion ring = sends ? heap_->make_region(ring_bytes) : SharedRegion();
    if (sends) shared.ring_offset = ring.offset;
    link = std::make_unique<Link>(Link{shared, peer, sends, ring_bytes, ring.data});
  }
  if (link->transfers.empty()) busy_.push_back(link.get());
  link->transfers.push_back({static_cast<std::byte*>(data), bytes});
  transfer.handle = link->ended + link->transfers.size();
}

bool Links::ended(const net::Transfer& transfer) const {
  return links_[index_of(transfer)]->ended >= transfer.handle;
}

bool Links::gone(int peer) const {
  const Status& theirs = status(places_[peer]);
  if (theirs.closed != 0) return true;
  // Unlike ringing, connecting does not wake the peer.
  const net::Socket probe = datagram_socket();
  const net::Address address = bell_address(theirs.bell_key);
  return probe && connect(probe.get(), address.data(), address.size()) != 0 &&
         errno == ECONNREFUSED;
}

bool Links::progress() {
  bool moved = false;
  for (Link* link : busy_) moved = (link->sends ? write(*link) : read(*link)) || moved;
  std::erase_if(busy_, [](const Link* link) { return link->transfers.empty(); });
  return moved;
}

// The store is sequentially consistent, as is arm()'s. So the peer sees it before it sleeps, unless
// this rank sees that it is armed.
void Links::publish(std::atomic<std::uint64_t>& word, const Link& link) const {
  word = link.position;
  Status& theirs = status(link.peer);
  if (theirs.armed == 0 || theirs.armed.exchange(0) == 0) return;
  const net::Address address = bell_address(theirs.bell_key);
  sendto(bell_.get(), "", 1, MSG_NOSIGNAL, address.data(), address.size());
}

void Links::arm() {
  for (char rung = 0; recv(bell_.get(), &rung, 1, 0) >= 0;) {
  }
  status(place_).armed = 1;
}

bool Links::write(Link& link) {
  const std::uint64_t received = link.ends.read;
  const std::uint64_t before = link.position;
  const auto room = [&] { return received + link.ring_bytes - link.position; };
  while (link.written < link.transfers.size() && room() > 0 &&
         link.position - before < kStrideBytes) {
    Link::Transfer& transfer = link.transfers[link.written];
    if (!link.bytes) {
      const auto offset = transfer.bytes > kCopiedBytes
                              ? heap_->locate(transfer.data, transfer.bytes)
                              : std::nullopt;
      new (link.ring + link.place())
          Preamble{transfer.bytes, offset ? SourceLocation::in_heap(*offset) : SourceLocation()};
      link.position += sizeof(Preamble);
      if (offset) transfer.awaited = link.position;
      link.bytes = offset ? 0 : transfer.bytes;
      link.done = 0;
    }
    const std::size_t bytes = link.stride(*link.bytes - link.done, room());
    std::memcpy(link.ring + link.place(), transfer.data + link.done, bytes);
    link.position += round_up(bytes, kLine);
    link.done += bytes;
    if (link.done < *link.bytes) continue;
    link.bytes.reset();
    ++link.written;
  }
  bool moved = link.position != before;
  if (moved) publish(link.ends.written, link);
  for (; link.written > 0 && link.transfers.front().awaited <= received; --link.written) {
    link.transfers.pop_front();
    ++link.ended;
    moved = true;
  }
  return moved;
}

bool Links::read(Link& link) {
  const std::uint64_t written = link.ends.written;
  if (written == link.position) return false;
  PeerView& view = views_[link.peer];
  const auto next = [&](std::size_t bytes) {
    return view.find(link.ends.ring_offset + link.place(), bytes);
  };
  const Link::Transfer& transfer = link.transfers.front();
  if (!link.bytes) {
    const Preamble preamble = *reinterpret_cast<const Preamble*>(next(sizeof(Preamble)));
    if (preamble.bytes > transfer.bytes) return false;
    if (preamble.source) {
      // A sender that has failed returns at once, and may have reused the memory.
      Word& closed = status(link.peer).closed;
      if (closed != 0) return false;
      workers_.copy(view.find(preamble.source.position(), preamble.bytes), transfer.data,
                    preamble.bytes);
      // Unlike a load, it can't take effect before the copy has read.
      if (closed.fetch_add(0) != 0) return false;
    }
    link.position += sizeof(Preamble);
    link.bytes = preamble.source ? 0 : preamble.bytes;
    link.done = 0;
  }
  const std::size_t bytes = link.stride(*link.bytes - link.done, written - link.position);
  std::memcpy(transfer.data + link.done, next(bytes), bytes);
  link.position += round_up(bytes, kLine);
  link.done += bytes;
  publish(link.ends.read, link);
  if (link.done == *link.bytes) {
    link.bytes.reset();
    link.transfers.pop_front();
    ++link.ended;
  }
  return true;
}

void Links::close() noexcept {
  status(place_).closed = 1;
  for (Link* link : busy_) link->transfers.clear();
  busy_.clear();
}

}  // namespace sw::shm
