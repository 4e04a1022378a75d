#include "checkpoint/file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <utility>

namespace sw::checkpoint {
namespace {

// The disk gets work in steps of this size, so that it writes while the next bytes are prepared.
constexpr std::size_t kWriteBehindBytes = std::size_t{8} << 20;
constexpr mode_t kFileMode = 0666;
constexpr mode_t kFolderMode = 0777;

[[noreturn]] void fail_on(const char* action, const std::string& path) {
  const int cause = errno;
  const std::string what = cat("can't ", action, " \"", path, "\"");
  errno = cause;
  fail_errno(what);
}

}  // namespace

File File::open(const std::string& path) {
  const PathKind kind = kind_of(path);
  if (kind == PathKind::absent) refuse("\"", path, "\" is missing");
  if (kind != PathKind::file) refuse("\"", path, "\" is not a regular file");
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_on("open", path);
  ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_SEQUENTIAL);
  return {descriptor, path};
}

File File::create(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode);
  if (descriptor < 0) fail_on("create", path);
  return {descriptor, path};
}

File File::open_folder(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_on("open the folder", path);
  return {descriptor, path};
}

void File::close() {
  if (!descriptor_.close()) fail_on("close", path_);
}

std::size_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor(), &status) != 0) fail_on("examine", path_);
  return static_cast<std::size_t>(status.st_size);
}

void File::read(std::size_t offset, void* data, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t got = ::pread(descriptor(), static_cast<std::byte*>(data) + done, bytes - done,
                                static_cast<off_t>(offset + done));
    if (got == 0) refuse("\"", path_, "\" is truncated: it ends before byte ", offset + bytes);
    if (got < 0 && errno != EINTR) fail_on("read", path_);
    if (got > 0) done += static_cast<std::size_t>(got);
  }
}

std::string File::read(std::size_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, text.data(), bytes);
  return text;
}

bool File::is_cached(std::size_t offset) const {
  char byte = 0;
  const iovec target{&byte, 1};
  return ::preadv2(descriptor(), &target, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1;
}

void File::write(std::size_t offset, const void* data, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t put = ::pwrite(descriptor(), static_cast<const std::byte*>(data) + done,
                                 bytes - done, static_cast<off_t>(offset + done));
    if (put < 0 && errno != EINTR) fail_on("write", path_);
    if (put > 0) done += static_cast<std::size_t>(put);
  }
  unsent_bytes_ += bytes;
  if (unsent_bytes_ >= kWriteBehindBytes) {
    ::sync_file_range(descriptor(), 0, 0, SYNC_FILE_RANGE_WRITE);  // sync() reports any failure.
    unsent_bytes_ = 0;
  }
}

void File::sync() {
  // EINVAL: the file system has nothing to sync for this kind of file, as some have for folders.
  if (::fsync(descriptor()) != 0 && errno != EINVAL) fail_on("sync", path_);
  unsent_bytes_ = 0;
}

StagedFile::StagedFile(std::string path, std::string scratch_path)
    : path_(std::move(path)), scratch_path_(std::move(scratch_path)) {
  if (kind_of("/proc/self/fd") == PathKind::folder) {
    const std::string folder = parent_of(path_);
    file_ = File(::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, kFileMode), path_);
  }
  if (file_.descriptor() < 0) {
    file_ = File::create(scratch_path_);
    named_ = true;
  }
}

StagedFile::~StagedFile() {
  if (named_) try_remove(scratch_path_);
}

void StagedFile::publish() {
  if (!named_) {
    // A link can't replace a file, so the file takes the scratch name first.
    file_.sync();  // The long wait comes while a kill still leaves nothing behind.
    const std::string self = cat("/proc/self/fd/", file_.descriptor());
    if (::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, scratch_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_on("create", scratch_path_);
    }
    named_ = true;
  }
  file_.sync();
  file_.close();
  rename_file(scratch_path_, path_);
  named_ = false;
}

PathKind kind_of(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return PathKind::absent;
    fail_on("examine", path);
  }
  if (S_ISDIR(status.st_mode)) return PathKind::folder;
  return S_ISREG(status.st_mode) ? PathKind::file : PathKind::other;
}

bool is_same_file(const std::string& first, const std::string& second) {
  struct stat a {};
  struct stat b {};
  return ::stat(first.c_str(), &a) == 0 && ::stat(second.c_str(), &b) == 0 &&
         a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

std::string join(const std::string& folder, std::string_view name) {
  return cat(folder, folder.ends_with('/') ? "" : "/", name);
}

std::string absolute(const std::string& path) {
  std::error_code error;
  const std::string whole = std::filesystem::absolute(path, error).string();
  return error ? path : whole;
}

std::string parent_of(const std::string& path) {
  const std::size_t last = path.find_last_not_of('/');
  if (last == std::string::npos) return "/";
  const std::size_t slash = path.rfind('/', last);
  if (slash == std::string::npos) return ".";
  return slash == 0 ? "/" : path.substr(0, slash);
}

std::vector<std::string> list_folder(const std::string& path) {
  const auto close = [](DIR* folder) { ::closedir(folder); };
  const std::unique_ptr<DIR, decltype(close)> folder(::opendir(path.c_str()), close);
  if (!folder) fail_on("list", path);
  std::vector<std::string> names;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  while (const dirent* entry = ::readdir(folder.get())) names.emplace_back(entry->d_name);
  return names;
}

void make_folder(const std::string& path) {
  const PathKind kind = kind_of(path);
  if (kind == PathKind::folder) return;
  require(kind == PathKind::absent, "\"", path, "\" exists and is not a folder");
  const std::string parent = parent_of(path);
  if (parent != path) make_folder(parent);
  if (::mkdir(path.c_str(), kFolderMode) != 0 && errno != EEXIST) fail_on("create", path);
  File::open_folder(parent).sync();
}

void rename_file(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return;
  if (errno == ENOSYS || errno == EOPNOTSUPP) {
    fail(SW_ERROR_SYSTEM, "can't replace \"", to,
         "\": its file system can't rename files; write to another one, and copy from there");
  }
  fail_on("replace", to);
}

void try_remove(const std::string& path) noexcept { ::unlink(path.c_str()); }

}  // namespace sw::checkpoint
