#include "checkpoint/commit.hpp"

#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <unordered_set>

#include "checkpoint/checksum.hpp"

namespace sw::checkpoint {
namespace {

constexpr std::string_view kPrefix = "shardwire-";
constexpr std::string_view kRankInfix = "-rank";
constexpr std::string_view kRankSuffix = ".safetensors";
constexpr std::string_view kScratchSuffix = "-manifest.tmp";

bool consists_of(std::string_view text, std::string_view characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string_view::npos;
}

// Only a name that a save would give counts. What a manifest lists never decides what is removed.
bool is_ours(std::string_view name) {
  if (!name.starts_with(kPrefix) || name.size() < kPrefix.size() + kChecksumDigits) return false;
  if (!consists_of(name.substr(kPrefix.size(), kChecksumDigits), "0123456789abcdef")) return false;
  name.remove_prefix(kPrefix.size() + kChecksumDigits);
  if (name == kScratchSuffix) return true;
  if (!name.starts_with(kRankInfix) || !name.ends_with(kRankSuffix)) return false;
  name.remove_prefix(kRankInfix.size());
  name.remove_suffix(kRankSuffix.size());
  return consists_of(name, "0123456789");
}

std::vector<std::string> our_files(const std::string& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](const std::string& name) { return !is_ours(name); });
  return names;
}

// What stays behind does no harm, and the next save tries again.
template <class Predicate>
void remove_ours_if(const std::string& folder, const Predicate& unwanted) noexcept {
  try {
    for (const std::string& name : our_files(folder)) {
      if (unwanted(name)) try_remove(join(folder, name));
    }
  } catch (const std::exception&) {
    return;
  }
}

// `files` are those of the manifest now in the folder. The rename that put it there must reach the
// disk before the files of the one before go, even if the save that made it did not live to sync.
void sync_and_keep_only(File& folder, const std::vector<FileRecord>& files) {
  folder.sync();
  std::unordered_set<std::string> wanted;
  for (const FileRecord& file : files) wanted.insert(file.name);
  remove_ours_if(folder.path(), [&](const std::string& name) { return !wanted.contains(name); });
}

}  // namespace

std::string rank_file_name(const std::string& save_id, int rank) {
  constexpr std::size_t kRankDigits = 5;
  std::string number = cat(rank);
  number.insert(0, kRankDigits - std::min(kRankDigits, number.size()), '0');
  return cat(kPrefix, save_id, kRankInfix, number, kRankSuffix);
}

Transaction::Transaction(const std::string& folder) : save_id_(random_id()) {
  make_folder(folder);
  folder_ = File::open_folder(folder);
  // Two saves would remove each other's files. Some network file systems have no locks to offer.
  if (::flock(folder_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(SW_ERROR_STATE, "another job is saving to \"", folder, "\"; give each its own folder");
  }
  check_and_tidy();
}

Transaction::~Transaction() {
  if (!committed_) {
    remove_ours_if(folder_.path(), [&](const std::string& name) {
      return name.compare(kPrefix.size(), save_id_.size(), save_id_) == 0;
    });
  }
  // Closing would not unlock it while a child that another thread forked has the descriptor.
  ::flock(folder_.descriptor(), LOCK_UN);
}

void Transaction::check_and_tidy() {
  const std::string& folder = folder_.path();
  const std::string path = join(folder, kManifestName);
  const auto slice = find_slice_folder(folder);
  require(!slice, "\"", folder, "\" holds slices of a tensor-parallel model, such as \"",
          slice.value_or(""), "\"; choose another folder");
  if (kind_of(path) == PathKind::absent) return sync_and_keep_only(folder_, {});
  std::string text;
  try {
    text = read_manifest_text(folder);
    const Manifest old = Manifest::decode(text, path);
    if (old.slice) {
      fail(SW_ERROR_ARGUMENT, "a save to \"", folder, "\" would replace ", old.slice->describe(),
           "; choose another folder");
    }
    sync_and_keep_only(folder_, old.files);
  } catch (const Error& error) {
    if (error.status() != SW_ERROR_CHECKPOINT) throw;
    // A damaged manifest of ours is replaced, and its files stay until then.
    require(!is_sealed(text), "a save would replace a checkpoint that this release can't read (",
            error.what(), "); choose another folder");
    require(text.find(kFormatName) != std::string::npos || !our_files(folder).empty(), "\"", path,
            "\" is not part of a Shardwire checkpoint, and a save would replace it; choose another "
            "folder");
  }
}

void Transaction::commit(const Manifest& manifest) {
  const std::string& folder = folder_.path();
  for (const FileRecord& record : manifest.files) {
    const std::string path = join(folder, record.name);
    require(
        kind_of(path) == PathKind::file && File::open(path).size() == record.bytes,
        "rank 0 does not see \"", path,
        "\" as it was written; every rank must save to the same folder, on a shared file system");
  }
  const std::string text = manifest.encode();
  const std::string path = join(folder, kManifestName);
  Manifest::decode(text, path);  // Never trade a checkpoint for one that a load would refuse.

  StagedFile staged(path, join(folder, cat(kPrefix, save_id_, kScratchSuffix)));
  staged.file().write(0, text.data(), text.size());
  folder_.sync();  // The rank files' names reach the disk before a manifest that lists them.
  // A network file system may report a failure for a rename that happened.
  committed_ = true;
  try {
    staged.publish();
  } catch (const Error&) {
    committed_ = kind_of(path) == PathKind::file && read_manifest_text(folder) == text;
    throw;
  }
  sync_and_keep_only(folder_, manifest.files);
}

}  // namespace sw::checkpoint
