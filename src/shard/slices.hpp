#pragma once

#include "comm/communicator.hpp"
#include "shard/model.hpp"

namespace sw {

// Tensor parallelism cuts a model into slices, and each has an optimizer on a communicator of its
// own. This is a slice's tie to the others. Until it has joined any, it stands for a whole model,
// and its calls send nothing.
class Slices {
 public:
  explicit Slices(Communicator& own) : own_(own) {}

  // Collective over `all`. It fails on every rank unless they form slices of one size, which are
  // numbered from 0 and have the same `settings` and tensors. From then on, a failure that poisons
  // this slice's communicator poisons `all`.
  void join(const std::shared_ptr<Communicator>& all, std::int64_t index, const Model& model,
            const std::string& settings, const Label& label);

  [[nodiscard]] bool several() const { return all_ != nullptr; }
  [[nodiscard]] std::size_t index() const { return index_; }
  [[nodiscard]] std::size_t count() const { return several() ? ranks_.size() : 1; }
  // The ranks of all slices.
  [[nodiscard]] Communicator& everyone() const { return several() ? *all_ : own_; }

  // Runs `work`, which fails on all ranks of this slice or on none. If it fails in any slice, it
  // fails in all.
  void agree(const Label& label, const std::function<void()>& work) const;
  // Makes flags on which each slice has agreed the maximum over the slices.
  void take_maximum(std::span<std::uint8_t> flags, const Label& label) const;
  // Every rank's value, by slice and then by its rank in the slice. It needs several slices.
  template <class T>
  [[nodiscard]] std::vector<std::vector<T>> gather(const T& mine, const Label& label) const {
    std::vector<T> values(static_cast<std::size_t>(all_->size()));
    all_->host_all_gather(&mine, values.data(), sizeof mine, label);
    std::vector<std::vector<T>> by_slice(ranks_.size());
    for (std::size_t slice = 0; slice < ranks_.size(); ++slice) {
      for (const std::size_t rank : ranks_[slice]) by_slice[slice].push_back(values[rank]);
    }
    return by_slice;
  }

  // Runs a call that the slices make together, and that may fail in this one alone. The failed call
  // then takes a call number, so that the other slices can't pair theirs with a later one. If
  // the communicator of all slices is poisoned, this slice's follows.
  template <class Body>
  void together(Body&& body) const {
    try {
      body();
    } catch (...) {
      if (several()) share_current_error();
      throw;
    }
  }

  // This slice's share of a sum of squares, of which `replicated` is from replicated tensors. Only
  // the first slice counts those, but a sum that is not finite stays so in any.
  [[nodiscard]] double counted_once(double squares, double replicated) const;

 private:
  void share_current_error() const noexcept;

  Communicator& own_;
  std::shared_ptr<Communicator> all_;
  std::size_t index_ = 0;
  std::vector<std::vector<std::size_t>> ranks_;  // Of each slice, as `all_` numbers them.
  std::shared_ptr<const void> tie_;
};

}  // namespace sw
