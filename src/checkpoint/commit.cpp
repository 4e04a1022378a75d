#include "checkpoint/commit.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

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
constexpr std::string_view kLockName = ".shardwire-lock";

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

void require_no_other_kind(const std::string& folder, const std::optional<SliceRecord>& slice) {
  const auto other = describe_other_kind(folder, slice);
  require(!other, "\"", folder, "\" holds ", other.value_or(""), ", but this is ",
          describe_slice(slice), "; choose another folder");
}

// Two saves would remove each other's files. Some network file systems have no locks to offer.
void lock_or_refuse(const File& file, int kind, const std::string& folder) {
  if (::flock(file.descriptor(), kind | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(SW_ERROR_STATE, "another job is saving to \"", folder, "\"; give each its own folder");
  }
}

bool still_has_its_name(const File& file) {
  struct stat opened {};
  struct stat named {};
  return ::fstat(file.descriptor(), &opened) == 0 && ::stat(file.path().c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

std::string rank_file_name(const std::string& save_id, int rank) {
  constexpr std::size_t kRankDigits = 5;
  std::string number = cat(rank);
  number.insert(0, kRankDigits - std::min(kRankDigits, number.size()), '0');
  return cat(kPrefix, save_id, kRankInfix, number, kRankSuffix);
}

void Transaction::Lock::take(const std::string& path, int kind) {
  make_folder(path);
  file = File::open_folder(path);
  lock_or_refuse(file, kind, path);
  if (kind == LOCK_EX) take_across_machines();
}

// On NFS and Lustre, only the lock of a regular file reaches other machines.
void Transaction::Lock::take_across_machines() {
  constexpr mode_t kMode = 0666;
  constexpr int kAttempts = 3;
  const std::string path = join(file.path(), kLockName);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    marker = {};
    File found(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, kMode), path);
    if (found.descriptor() < 0) return;  // A mount that can't open a file so can't lock one either.
    lock_or_refuse(found, LOCK_EX, file.path());
    marker = std::move(found);
    if (still_has_its_name(marker)) return;  // Its last holder may have removed it meanwhile.
  }
}

// Closing would not unlock them while a child that another thread forked has the descriptors.
Transaction::Lock::~Lock() {
  if (marker.descriptor() >= 0) {
    try_remove(marker.path());
    ::flock(marker.descriptor(), LOCK_UN);
  }
  if (file.descriptor() >= 0) ::flock(file.descriptor(), LOCK_UN);
}

Transaction::Transaction(const std::string& path, std::optional<SliceRecord> slice)
    : slice_(std::move(slice)), save_id_(random_id()) {
  (slice_ ? parent_ : folder_).take(path, slice_ ? LOCK_SH : LOCK_EX);
  require_no_other_kind(path, slice_);
  if (slice_) folder_.take(join(path, slice_->folder_name()), LOCK_EX);
  check_and_tidy();
}

Transaction::~Transaction() {
  if (committed_) return;
  remove_ours_if(folder(), [&](const std::string& name) {
    return name.compare(kPrefix.size(), save_id_.size(), save_id_) == 0;
  });
}

void Transaction::check_and_tidy() {
  const std::string path = join(folder(), kManifestName);
  if (kind_of(path) == PathKind::absent) {
    files_.emplace();
    return sync_and_tidy();
  }
  std::string text;
  try {
    text = read_manifest_text(folder());
    const Manifest old = Manifest::decode(text, path);
    require(same_slice(old.slice, slice_), "a save to \"", folder(), "\" would replace ",
            describe_slice(old.slice), "; choose another folder");
    old_identity_ = checksum(text);
    old_writer_ = old.writer;
    files_ = old.files;
  } catch (const Error& error) {
    if (error.status() != SW_ERROR_CHECKPOINT) throw;
    // A damaged manifest of ours is replaced, and its files stay until then.
    require(!is_sealed(text), "a save would replace a checkpoint that this release can't read (",
            error.what(), "); choose another folder");
    require(text.find(kFormatName) != std::string::npos || !our_files(folder()).empty(), "\"", path,
            "\" is not part of a Shardwire checkpoint, and a save would replace it; choose another "
            "folder");
    return;
  }
  sync_and_tidy();
}

// The rename that put the manifest there must reach the disk before the files of the one before go,
// even if the save that made it did not live to sync.
void Transaction::sync_and_tidy() {
  folder_.file.sync();
  // Until the slices have chosen between a manifest and the previous one, both keep their files.
  if (slice_ && kind_of(join(folder(), kPreviousManifestName)) != PathKind::absent) return;
  if (!files_) return;
  std::unordered_set<std::string> wanted;
  for (const FileRecord& file : *files_) wanted.insert(file.name);
  remove_ours_if(folder(), [&](const std::string& name) { return !wanted.contains(name); });
}

void Transaction::commit(const Manifest& manifest) {
  for (const FileRecord& record : manifest.files) {
    const std::string path = join(folder(), record.name);
    require(
        kind_of(path) == PathKind::file && File::open(path).size() == record.bytes,
        "rank 0 does not see \"", path,
        "\" as it was written; every rank must save to the same folder, on a shared file system");
  }
  const std::string text = manifest.encode();
  const std::string path = join(folder(), kManifestName);
  Manifest::decode(text, path);  // Never trade a checkpoint for one that a load would refuse.

  const std::string scratch = join(folder(), cat(kPrefix, save_id_, kScratchSuffix));
  if (slice_ && !old_identity_.empty()) {
    // A copy also works on mounts that have no hard links.
    const std::string old = read_manifest_text(folder());
    StagedFile previous(join(folder(), kPreviousManifestName), scratch);
    previous.file().write(0, old.data(), old.size());
    previous.publish();
  }
  StagedFile staged(path, scratch);
  staged.file().write(0, text.data(), text.size());
  folder_.file.sync();  // The other names reach the disk before a manifest that relies on them.
  // A network file system may report a failure for a rename that happened.
  committed_ = true;
  try {
    staged.publish();
  } catch (const Error&) {
    committed_ = kind_of(path) == PathKind::file && read_manifest_text(folder()) == text;
    throw;
  }
  files_ = manifest.files;
  sync_and_tidy();
}

void Transaction::restore_previous() {
  rename_file(join(folder(), kPreviousManifestName), join(folder(), kManifestName));
  check_and_tidy();
}

void Transaction::drop_previous() {
  const std::string previous = join(folder(), kPreviousManifestName);
  if (kind_of(previous) == PathKind::absent) return;
  try_remove(previous);
  sync_and_tidy();
}

}  // namespace sw::checkpoint
