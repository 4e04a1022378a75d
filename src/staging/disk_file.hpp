#pragma once

#include <atomic>
#include <mutex>

#include "base/fork.hpp"
#include "comm/communicator.hpp"

namespace sw {

// Direct I/O needs its addresses, offsets and lengths to be multiples of this.
inline constexpr std::size_t kDiskBlock = 4096;

// Bytes that live in a file instead of in memory, and start as zeros. The file has no name, so it
// ends with the process. It bypasses the page cache where the file system allows that.
//
// What it holds can't be had from anywhere else, so an I/O error poisons the communicator.
class DiskFile {
 public:
  // Reserves the space. It allocates host_bytes(bytes) in the host tier.
  DiskFile(Communicator& comm, std::string folder, std::size_t bytes);
  static std::size_t host_bytes(std::size_t bytes);

  // These take memory of the host tier, which forks leave out, and round `bytes` up to whole
  // blocks. Any thread.
  void read(std::size_t offset, std::byte* data, std::size_t bytes);
  void write(std::size_t offset, const std::byte* data, std::size_t bytes);
  // Finds the errors of writes that the page cache has put off. A read may give the old bytes after
  // such an error, so none counts without this.
  void flush();

  // As transfer(), between any elements of the file and any memory.
  void copy_out(std::size_t offset, void* values, std::size_t bytes, Stream& stream);
  void copy_in(const void* values, DType type, std::size_t offset, DType stored, std::size_t count,
               Stream& stream);

  [[nodiscard]] std::size_t bytes_read() const { return bytes_read_; }
  [[nodiscard]] std::size_t bytes_written() const { return bytes_written_; }

 private:
  // Calls work(offset, bytes, done) for stretches whose blocks fit in `bounce_`.
  template <class Work>
  void in_stretches(std::size_t offset, std::size_t bytes, const Work& work);
  // Repeats call(done) until it has moved `bytes`.
  template <class Call>
  void move_all(const char* verb, std::size_t bytes, const Call& call);
  [[noreturn]] void lose(const char* verb, const std::string& cause);

  Communicator& comm_;
  std::string folder_;
  UnforkedDescriptor file_;
  bool direct_ = false;
  std::mutex bounce_mutex_;
  Buffer bounce_;
  std::atomic<std::size_t> bytes_read_{0};
  std::atomic<std::size_t> bytes_written_{0};
  std::atomic<std::size_t> bytes_flushed_{0};
};

}  // namespace sw
