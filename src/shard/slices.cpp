#include "shard/slices.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "comm/agreement.hpp"

namespace sw {
namespace {

// Where a rank of all slices says that it is.
struct PlaceInSlice {
  std::int64_t slice;
  std::int64_t first;  // Rank 0 of its own communicator, as all slices number it.
  std::int64_t rank;
  std::int64_t size;
};

std::vector<std::vector<std::size_t>> ranks_of_slices(const std::vector<PlaceInSlice>& places) {
  constexpr const char* kAdvice = "; give the ranks of each slice its number, counted from 0";
  const auto size = static_cast<std::size_t>(places[0].size);
  std::map<std::int64_t, std::vector<std::size_t>> numbered;
  for (std::size_t rank = 0; rank < places.size(); ++rank) {
    const PlaceInSlice& place = places[rank];
    require(place.size == places[0].size, "the slice of rank 0 has ", size,
            " ranks, but that of rank ", rank, " has ", place.size, "; slices must have one size");
    std::vector<std::size_t>& ranks = numbered[place.slice];
    require(ranks.empty() || places[ranks[0]].first == place.first, "rank ",
            ranks.empty() ? 0 : ranks[0], " and rank ", rank, " both have slice ", place.slice,
            ", but not the same communicator", kAdvice);
    ranks.push_back(rank);
  }
  std::vector<std::vector<std::size_t>> slices;
  for (auto& [slice, ranks] : numbered) {
    require(ranks.size() == size, "rank ", ranks[0], " has slice ", slice,
            ", but some ranks of its communicator have another, or are not in all_slices", kAdvice);
    require(slice == std::ssize(slices), "rank ", ranks[0], " has slice ", slice,
            ", but there are ", numbered.size(), " slices", kAdvice);
    std::ranges::sort(ranks, {}, [&](std::size_t rank) { return places[rank].rank; });
    slices.push_back(std::move(ranks));
  }
  return slices;
}

// A tensor that is cut may be cut unevenly, so only replicated ones need the same shape.
std::string describe_across_slices(const Model& model) {
  std::string text;
  for (const TensorSpec& spec : model.tensors()) {
    text += cat(spec.replicated ? "replicated " : "", "tensor \"", spec.name, "\" (");
    for (const std::int64_t extent : spec.shape) text += spec.replicated ? cat(extent, " x ") : "";
    text += cat(name_of(spec.type), ", ", spec.trained() ? cat("group ", spec.group) : "frozen",
                spec.rule == kBuiltIn ? "" : cat(", rule ", spec.rule), ")\n");
  }
  for (const RuleSpec& rule : std::span(model.rules()).subspan(1)) {
    text += cat("rule \"", rule.name, "\"\n");
  }
  return text;
}

}  // namespace

void Slices::join(const std::shared_ptr<Communicator>& all, std::int64_t index, const Model& model,
                  const std::string& settings, const Label& label) {
  PlaceInSlice mine{index, own_.rank() == 0 ? all->rank() : 0, own_.rank(), own_.size()};
  all->agree(label,
             [&] { own_.host_all_reduce(&mine.first, 1, DType::int64, ReduceOp::sum, label); });
  std::vector<PlaceInSlice> places(static_cast<std::size_t>(all->size()));
  all->host_all_gather(&mine, places.data(), sizeof mine, label);
  ranks_ = ranks_of_slices(places);
  if (ranks_.size() == 1) return;
  require_same_everywhere(*all, settings + describe_across_slices(model),
                          {"the slices of a tensor-parallel model"});
  all_ = all;
  index_ = static_cast<std::size_t>(index);
  tie_ = own_.pass_failures_to(*all, cat("among the ranks of slice ", index, ", "));
}

void Slices::agree(const Label& label, const std::function<void()>& work) const {
  several() ? all_->agree(label, work) : work();
}

void Slices::take_maximum(std::span<std::uint8_t> flags, const Label& label) const {
  if (several())
    all_->host_all_reduce(flags.data(), flags.size(), DType::uint8, ReduceOp::max, label);
}

// The difference is off by the rounding of `squares`, and the sum over all slices is no smaller.
double Slices::counted_once(double squares, double replicated) const {
  return index_ == 0 || !std::isfinite(squares) ? squares : std::max(squares - replicated, 0.0);
}

void Slices::share_current_error() const noexcept {
  try {
    all_->check();
    all_->refuse(cat("in slice ", index_, ", ", current_error().what()));
  } catch (const Error& poison) {
    own_.abort(poison);
  } catch (...) {
    all_->refuse({});  // There is no memory for a message.
  }
}

}  // namespace sw
