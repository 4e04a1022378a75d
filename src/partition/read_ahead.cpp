#include "partition/read_ahead.hpp"

namespace sw {

ReadAhead::ReadAhead(Communicator& comm, const Slot& weights, const ReadAheadPlan& plan)
    : comm_(comm),
      weights_(weights),
      window_bytes_(plan.window_bytes),
      memory_(comm.device().allocate(plan.bytes(), Tier::host)),
      holders_(plan.windows),
      readers_{make_queue_stream("disk"), make_queue_stream("disk")} {
  for (std::size_t i = 0; i < holders_.size(); ++i) {
    holders_[i].data = memory_.data() + i * window_bytes_;
    holders_[i].reader = readers_.at(i % readers_.size()).get();
    holders_[i].filled = make_host_event();
  }
}

std::vector<ReadAhead::Piece> ReadAhead::pieces_of(Id part) const {
  const std::size_t bytes = weights_.on_disk(part).size() * size_of(weights_.type(part));
  std::vector<Piece> pieces;
  for (std::size_t begin = 0; begin < bytes; begin += window_bytes_) {
    pieces.push_back({part, begin, std::min(window_bytes_, bytes - begin)});
  }
  return pieces;
}

void ReadAhead::expect(std::span<const Id> parts) {
  wanted_.clear();
  for (const Id part : parts) {
    if (wanted_.size() >= holders_.size()) break;
    std::ranges::copy(pieces_of(part), std::back_inserter(wanted_));
  }
  fill();
}

void ReadAhead::fill() {
  DiskFile& file = *weights_.file();
  const std::span first = std::span(wanted_).first(std::min(wanted_.size(), holders_.size()));
  for (Holder& holder : holders_) {
    const bool stale = holder.written != file.bytes_written();
    if (stale || std::ranges::find(first, holder.piece) == first.end()) holder.piece.reset();
  }
  for (const Piece& piece : first) {
    if (std::ranges::find(holders_, piece, &Holder::piece) != holders_.end()) continue;
    Holder& holder = *std::ranges::find(holders_, std::optional<Piece>(), &Holder::piece);
    holder.piece = piece;
    holder.written = file.bytes_written();
    const std::size_t offset = weights_.disk_place(piece.part, 0).offset + piece.begin;
    holder.reader->run([&comm = comm_, &file, offset, bytes = piece.bytes, data = holder.data,
                        emptied = std::move(holder.emptied)] {
      if (emptied) wait_unless_poisoned(comm, *emptied);
      file.flush();
      file.read(offset, data, bytes);
    });
    holder.reader->record(*holder.filled);
  }
}

void ReadAhead::copy(Id part, std::byte* destination, Stream& copies) {
  const std::vector<Piece> pieces = pieces_of(part);
  std::erase_if(wanted_, [&](const Piece& piece) { return piece.part == part; });
  wanted_.insert(wanted_.begin(), pieces.begin(), pieces.end());
  fill();
  for (const Piece& piece : pieces) {
    Holder& holder = *std::ranges::find(holders_, piece, &Holder::piece);
    wait_unless_poisoned(comm_, *holder.filled);
    comm_.device().copy(holder.data, destination + piece.begin, piece.bytes, copies);
    holder.emptied = record_event(comm_.device(), copies);
    wanted_.erase(wanted_.begin());
    fill();
  }
}

}  // namespace sw
