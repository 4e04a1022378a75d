#include "comm/meeting/local_socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <optional>
#include <random>
#include <thread>

#include "base/error.hpp"
#include "base/thread.hpp"
#include "comm/meeting/socket.hpp"

namespace sw::local {
namespace {

using net::Address;
using net::Socket;

void pause_for(const Socket& socket) {
  pollfd watched{socket.get(), POLLIN, 0};
  poll(&watched, 1, static_cast<int>(kPollInterval.count()));
}

// A message of one byte with room for one descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    message.msg_iov = &vector;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;
  ~DescriptorMessage() = default;

  char byte = 0;
  iovec vector{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

// Hands a file to this user's processes for as long as it lives.
class FileServer {
 public:
  FileServer(const Address& address, int file) : listener_(net::listen_at(address)), file_(file) {
    if (!listener_) fail(SW_ERROR_SYSTEM, "the socket ", address.text(), " is taken");
    // The thread needs one more descriptor, and could tell nobody that there is none.
    if (!Descriptor(fcntl(file, F_DUPFD_CLOEXEC, 0))) fail_errno("can't accept other ranks");
    thread_ = start_thread("sw-handover", [this] { serve(); });
  }
  FileServer(const FileServer&) = delete;
  FileServer& operator=(const FileServer&) = delete;
  ~FileServer() {
    stop_ = true;
    shutdown(listener_.get(), SHUT_RDWR);
    thread_.join();
  }

 private:
  void serve() noexcept {
    try {
      for (int error = 0; !stop_; pause_for(listener_)) {
        if (const Socket client = net::accept_from(listener_, error)) send_file(client);
        if (error == EMFILE || error == ENFILE) fail_errno("can't accept another rank");
      }
    } catch (const std::exception&) {
      shutdown(listener_.get(), SHUT_RDWR);  // Ranks that call later are refused, and say so.
    }
  }

  void send_file(const Socket& client) const {
    DescriptorMessage envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof file_);
    std::memcpy(CMSG_DATA(header), &file_, sizeof file_);
    sendmsg(client.get(), &envelope.message, MSG_NOSIGNAL);
  }

  Socket listener_;
  int file_;
  std::atomic<bool> stop_{false};
  std::thread thread_;
};

Descriptor fetch_file(const Address& address, int owner, const WaitLimits& limits) {
  int error = 0;
  const Socket server = net::connect_to(address, error);
  DescriptorMessage envelope;
  for (const Deadline deadline(limits.timeout);; pause_for(server)) {
    const ssize_t got = server ? recvmsg(server.get(), &envelope.message, MSG_CMSG_CLOEXEC) : 0;
    if (got > 0) break;
    if (got == 0 || (errno != EAGAIN && errno != EINTR) || deadline.expired()) {
      fail(SW_ERROR_PEER, "rank ", owner, " did not hand over the job's shared memory");
    }
    limits.check_cancel();
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr || header->cmsg_len != CMSG_LEN(sizeof(int))) {
    fail(SW_ERROR_SYSTEM,
         "can't receive the job's shared memory: too many open files; raise `ulimit -n`");
  }
  int file = -1;
  std::memcpy(&file, CMSG_DATA(header), sizeof file);
  return Descriptor(file);
}

}  // namespace

Descriptor share_file(Bootstrap& bootstrap, int rank, int size, const WaitLimits& limits,
                      const std::function<Descriptor()>& make, int owner) {
  if (size == 1) return make();
  Descriptor file;
  std::optional<FileServer> server;
  std::uint64_t key = 0;
  const auto address = [&key] { return Address::local(cat("shardwire-memory-", key)); };
  agree_on(bootstrap, size, [&] {
    if (rank != owner) return;
    file = make();
    std::random_device random;
    key = std::uint64_t{random()} << 32U | random();
    server.emplace(address(), file.get());
  });
  key = gather_values(bootstrap, size, key)[owner];
  agree_on(bootstrap, size, [&] {
    if (rank != owner) file = fetch_file(address(), owner, limits);
  });
  return file;
}

}  // namespace sw::local
