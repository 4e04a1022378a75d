#include "checkpoint/slice_folders.hpp"

#include "base/hash.hpp"
#include "base/log.hpp"
#include "checkpoint/checksum.hpp"

namespace sw::checkpoint {
namespace {

// Stands for the save that a manifest is of. 0 is no manifest.
using SaveMark = std::uint64_t;

struct SlicesSaves {
  SaveMark current = 0;
  SaveMark previous = 0;
};

SliceRecord record_of(const Slices& slices) { return {slices.index(), slices.count()}; }

SaveMark mark_of(const Reader& reader) { return hash_text(reader.manifest().slice->save) | 1U; }

// A manifest that is absent or damaged is none to fall back on.
std::optional<Reader> try_open(const std::string& folder, const SliceRecord& slice,
                               std::string_view name) {
  try {
    return Reader(folder, slice, name);
  } catch (const Error& error) {
    if (error.status() != SW_ERROR_CHECKPOINT) throw;
    return std::nullopt;
  }
}

// Collective. The last save that every slice has, or 0. Rank 0 of each slice speaks for it.
SaveMark common_save(const Slices& slices, const SlicesSaves& mine, const Label& label) {
  const auto all = slices.gather(mine, label);
  for (const SaveMark save : {all[0][0].current, all[0][0].previous}) {
    const auto has = [&](const std::vector<SlicesSaves>& ranks) {
      return ranks[0].current == save || ranks[0].previous == save;
    };
    if (save != 0 && std::ranges::all_of(all, has)) return save;
  }
  return 0;
}

// Two groups of one job that save to one folder may be slices that were never declared. A group
// that has loaded the checkpoint takes it over.
void require_same_group(const Transaction& transaction, const Communicator& comm,
                        const std::string& loaded, const std::optional<WriterRecord>& mine) {
  const std::optional<WriterRecord>& theirs = transaction.old_writer();
  if (!mine || !theirs || theirs->job != mine->job || transaction.old_identity() == loaded) return;
  require(std::ranges::count(comm.origin().ranks, theirs->rank) > 0, "a save to \"",
          transaction.folder(), "\" would replace the checkpoint that another group of this job ",
          "has saved there, with the job's rank ", theirs->rank,
          ". Give each group its own folder, or if they hold slices of a tensor-parallel model, "
          "create their optimizers with all_slices");
}

}  // namespace

std::string own_folder(const std::string& folder, const Slices& slices) {
  return slices.several() ? join(folder, record_of(slices).folder_name()) : folder;
}

std::unique_ptr<Transaction> begin_save(const std::string& folder, const Communicator& comm,
                                        const Slices& slices, const std::string& loaded,
                                        Manifest& manifest, const Label& label) {
  Communicator& everyone = slices.everyone();
  if (slices.several()) {
    manifest.slice = record_of(slices);
    manifest.slice->save =
        everyone.host_all_gather(everyone.rank() == 0 ? random_id() : "", label)[0];
  } else if (const Origin& origin = comm.origin(); !origin.ranks.empty()) {
    manifest.writer = {checksum(&origin.job, sizeof origin.job), origin.ranks[0]};
  }

  std::unique_ptr<Transaction> transaction;
  SlicesSaves mine;
  try {
    everyone.agree(label, [&] {
      if (comm.rank() != 0) return;
      auto begun = std::make_unique<Transaction>(folder, manifest.slice);
      require_same_group(*begun, comm, loaded, manifest.writer);
      transaction = std::move(begun);
      if (!manifest.slice) return;
      const auto mark = [&](std::string_view name) {
        const std::optional<Reader> reader = try_open(transaction->folder(), *manifest.slice, name);
        return reader ? mark_of(*reader) : 0;
      };
      mine = {mark(kManifestName), mark(kPreviousManifestName)};
    });
    if (!slices.several()) return transaction;
    // The save that all slices have is the one to keep, however many crashes follow each other.
    const SaveMark common = common_save(slices, mine, label);
    everyone.agree(label, [&] {
      if (!transaction) return;
      if (common != 0 && common != mine.current) transaction->restore_previous();
      transaction->drop_previous();
    });
  } catch (const Error&) {
    // No rank returns before the other slices' folders are unlocked.
    if (slices.several()) everyone.agree(label, [&] { transaction.reset(); });
    throw;
  }
  return transaction;
}

Reader open_last_save(const std::string& folder, const Slices& slices, const Label& label) {
  std::optional<Reader> current;
  std::optional<Reader> previous;
  slices.everyone().agree(label, [&] {
    if (!slices.several()) {
      current.emplace(folder);
      return;
    }
    const SliceRecord slice = record_of(slices);
    const std::string own = own_folder(folder, slices);
    if (kind_of(own) == PathKind::absent) {
      if (const auto other = describe_other_kind(folder, slice)) {
        refuse("\"", folder, "\" holds ", *other, ", but this is ", slice.describe(),
               "; Shardwire does not know how tensors are cut, so load it as it was saved");
      }
    }
    current.emplace(own, slice);
    previous = try_open(own, slice, kPreviousManifestName);
  });
  if (!slices.several()) return std::move(current.value());

  const SlicesSaves mine{mark_of(current.value()), previous ? mark_of(*previous) : 0};
  const SaveMark common = common_save(slices, mine, label);
  if (common == 0) {
    refuse("the slices in \"", folder,
           "\" are from different saves; copy all of them from one save, or load another folder");
  }
  // A rank that sees other manifests than rank 0 of its slice is found when they compare them.
  if (common == mine.current || !previous) return std::move(current.value());
  log_warn("the last save to \"", folder, "\" did not finish in every slice, so slice ",
           slices.index(), " loads the one before");
  return std::move(*previous);
}

}  // namespace sw::checkpoint
