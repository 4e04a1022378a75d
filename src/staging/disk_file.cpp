#include "staging/disk_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/log.hpp"
#include "staging/transfer.hpp"

namespace sw {
namespace {

constexpr std::size_t kMostBounceBytes = std::size_t{2} << 20;

std::string text_of(int error) { return std::generic_category().message(error); }

UnforkedDescriptor make_unnamed_file(const std::string& folder) {
  std::error_code ignored;  // Making the file reports it.
  std::filesystem::create_directories(folder, ignored);
  UnforkedDescriptor file(open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  if (file) return file;
  // Network file systems have no unnamed files.
  std::string name = folder + "/shardwire-XXXXXX";
  file = UnforkedDescriptor(mkostemp(name.data(), O_CLOEXEC));
  if (!file || unlink(name.c_str()) != 0) fail_errno(cat("can't make a file in \"", folder, "\""));
  return file;
}

}  // namespace

std::size_t DiskFile::host_bytes(std::size_t bytes) {
  return std::min(kMostBounceBytes, round_up(bytes / 16, kDiskBlock));
}

DiskFile::DiskFile(Communicator& comm, std::string folder, std::size_t bytes)
    : comm_(comm),
      folder_(std::move(folder)),
      file_(make_unnamed_file(folder_)),
      bounce_(comm.device().allocate(host_bytes(bytes), Tier::host)) {
  struct statfs system {};
  fstatfs(file_.get(), &system);
  if (system.f_type == TMPFS_MAGIC) {
    log_warn("disk_path \"", folder_, "\" is a tmpfs, whose files take memory");
  }
  // Asking for too much would fill the disk for a moment, under other programs too.
  const auto free = static_cast<std::size_t>(system.f_bavail * system.f_bsize);
  const int error = system.f_blocks > 0 && bytes > free
                        ? ENOSPC
                        : posix_fallocate(file_.get(), 0, static_cast<off_t>(bytes));
  if (error != 0) {
    fail(SW_ERROR_SYSTEM, "can't reserve ", format_bytes(bytes), " in \"", folder_,
         "\", which has ", format_bytes(free), " free: ", text_of(error),
         "; choose another disk_path, or lower disk_ratio");
  }
  direct_ = fcntl(file_.get(), F_SETFL, O_DIRECT) == 0 &&
            pread(file_.get(), bounce_.data(), kDiskBlock, 0) >= 0;
  if (direct_) return;
  fcntl(file_.get(), F_SETFL, 0);
  log_info("\"", folder_, "\" has no direct I/O, so state goes through the page cache");
}

void DiskFile::lose(const char* verb, const std::string& cause) {
  comm_.abort({SW_ERROR_SYSTEM,
               cat("can't ", verb, " the state in \"", folder_, "\": ", cause,
                   ". That state is lost, and a step may be half applied, so this job can neither "
                   "train nor save. Its checkpoints are intact; restart from the last one")});
  comm_.check();
  fail(SW_ERROR_INTERNAL, "an aborted communicator goes on");
}

template <class Call>
void DiskFile::move_all(const char* verb, std::size_t bytes, const Call& call) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = call(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) lose(verb, moved < 0 ? text_of(errno) : "the file has been cut short");
    done += static_cast<std::size_t>(moved);
  }
}

void DiskFile::read(std::size_t offset, std::byte* data, std::size_t bytes) {
  bytes = round_up(bytes, kDiskBlock);
  move_all("read", bytes, [&](std::size_t done) {
    return pread(file_.get(), data + done, bytes - done, static_cast<off_t>(offset + done));
  });
  bytes_read_ += bytes;
}

void DiskFile::write(std::size_t offset, const std::byte* data, std::size_t bytes) {
  bytes = round_up(bytes, kDiskBlock);
  move_all("write", bytes, [&](std::size_t done) {
    return pwrite(file_.get(), data + done, bytes - done, static_cast<off_t>(offset + done));
  });
  bytes_written_ += bytes;
}

void DiskFile::flush() {
  const std::size_t written = bytes_written_;
  if (direct_ || written == bytes_flushed_) return;
  if (fdatasync(file_.get()) != 0) lose("write", text_of(errno));
  bytes_flushed_ = written;
}

template <class Work>
void DiskFile::in_stretches(std::size_t offset, std::size_t bytes, const Work& work) {
  const std::lock_guard lock(bounce_mutex_);
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t at = offset + done;
    const std::size_t length = std::min(bytes - done, bounce_.size() - at % kDiskBlock);
    work(at, length, done);
    done += length;
  }
}

void DiskFile::copy_out(std::size_t offset, void* values, std::size_t bytes, Stream& stream) {
  flush();
  in_stretches(offset, bytes, [&](std::size_t at, std::size_t length, std::size_t done) {
    const std::size_t head = at % kDiskBlock;
    read(at - head, bounce_.data(), head + length);
    transfer(comm_, bounce_.data() + head, DType::uint8, element(values, DType::uint8, done),
             DType::uint8, length, stream);
  });
}

void DiskFile::copy_in(const void* values, DType type, std::size_t offset, DType stored,
                       std::size_t count, Stream& stream) {
  const std::size_t width = size_of(stored);
  in_stretches(offset, count * width, [&](std::size_t at, std::size_t length, std::size_t done) {
    // The blocks at the two ends may have other elements too.
    const std::size_t head = at % kDiskBlock;
    const std::size_t last = (head + length) / kDiskBlock * kDiskBlock;
    if (head != 0 && last != 0) read(at - head, bounce_.data(), kDiskBlock);
    if (head + length != last) read(at - head + last, bounce_.data() + last, kDiskBlock);
    transfer(comm_, element(values, type, done / width), type, bounce_.data() + head, stored,
             length / width, stream);
    write(at - head, bounce_.data(), head + length);
  });
}

}  // namespace sw
