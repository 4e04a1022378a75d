#include "comm/meeting/local_socket.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <optional>
#include <random>
#include <thread>

#include "base/error.hpp"
#include "base/thread.hpp"

namespace sw::local {
namespace {

struct Address {
  explicit Address(const std::string& name)
      : size(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                    name.copy(&path.sun_path[1], sizeof path.sun_path - 1))) {}
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&path); }

  sockaddr_un path{AF_UNIX, {}};
  socklen_t size;
};

Descriptor open_socket() {
  Descriptor opened(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened) fail_errno("can't open a Unix socket");
  return opened;
}

// An abstract socket has no permissions, so both ends check the other's user.
bool is_this_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void pause_for(const Descriptor& socket, short events) {
  pollfd watched{socket.get(), events, 0};
  poll(&watched, 1, static_cast<int>(kPollInterval.count()));
}

// Repeats step(bytes done), which works like send or recv.
template <class Step>
Outcome transfer(const Descriptor& socket, short events, std::size_t bytes,
                 const Deadline& deadline, const WaitLimits& limits, Step step) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = step(done);
    if (moved > 0) {
      done += static_cast<std::size_t>(moved);
      continue;
    }
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) return Outcome::closed;
    limits.check_cancel();
    if (deadline.expired()) return Outcome::late;
    pause_for(socket, events);
  }
  return Outcome::done;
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
  FileServer(const std::string& name, int file) : listener_(listen_on(name)), file_(file) {
    if (!listener_) fail(SW_ERROR_SYSTEM, "the socket ", name, " is taken");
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
      for (; !stop_; pause_for(listener_, POLLIN)) {
        if (const Descriptor client = accept_from(listener_)) send_file(client);
      }
    } catch (const std::exception&) {
      shutdown(listener_.get(), SHUT_RDWR);  // Ranks that call later are refused, and say so.
    }
  }

  void send_file(const Descriptor& client) const {
    DescriptorMessage envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof file_);
    std::memcpy(CMSG_DATA(header), &file_, sizeof file_);
    sendmsg(client.get(), &envelope.message, MSG_NOSIGNAL);
  }

  Descriptor listener_;
  int file_;
  std::atomic<bool> stop_{false};
  std::thread thread_;
};

Descriptor fetch_file(const std::string& name, const WaitLimits& limits) {
  const Descriptor server = connect_to(name);
  DescriptorMessage envelope;
  const auto receive = [&](std::size_t) {
    return recvmsg(server.get(), &envelope.message, MSG_CMSG_CLOEXEC);
  };
  if (!server ||
      transfer(server, POLLIN, 1, Deadline(limits.timeout), limits, receive) != Outcome::done) {
    fail(SW_ERROR_PEER, "rank 0 did not hand over the job's shared memory");
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr || header->cmsg_len != CMSG_LEN(sizeof(int))) {
    fail(SW_ERROR_SYSTEM, "can't receive the job's shared memory: too many open files");
  }
  int file = -1;
  std::memcpy(&file, CMSG_DATA(header), sizeof file);
  return Descriptor(file);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor listen_on(const std::string& name) {
  Descriptor listener = open_socket();
  const Address address(name);
  if (bind(listener.get(), address.get(), address.size) != 0) {
    if (errno == EADDRINUSE) return {};
    fail_errno(cat("can't bind the socket ", name));
  }
  if (listen(listener.get(), SOMAXCONN) != 0) fail_errno(cat("can't listen on ", name));
  return listener;
}

Descriptor connect_to(const std::string& name) {
  Descriptor server = open_socket();
  const Address address(name);
  if (connect(server.get(), address.get(), address.size) != 0) {
    if (errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR) return {};
    fail_errno(cat("can't connect to the socket ", name));
  }
  if (!is_this_user(server)) {
    fail(SW_ERROR_PEER, "another user holds this job's socket, ", name,
         "; all ranks must run as one user, and each job needs its own name");
  }
  return server;
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor client(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client && (errno == EMFILE || errno == ENFILE)) fail_errno("can't accept another rank");
  if (!client || !is_this_user(client)) return {};
  return client;
}

Outcome send_all(const Descriptor& socket, const void* data, std::size_t bytes,
                 const Deadline& deadline, const WaitLimits& limits) {
  return transfer(socket, POLLOUT, bytes, deadline, limits, [&](std::size_t done) {
    return send(socket.get(), static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
  });
}

Outcome receive_all(const Descriptor& socket, void* data, std::size_t bytes,
                    const Deadline& deadline, const WaitLimits& limits) {
  return transfer(socket, POLLIN, bytes, deadline, limits, [&](std::size_t done) {
    return recv(socket.get(), static_cast<char*>(data) + done, bytes - done, 0);
  });
}

Descriptor share_file(Bootstrap& bootstrap, int rank, int size, const WaitLimits& limits,
                      const std::function<Descriptor()>& make) {
  if (size == 1) return make();
  Descriptor file;
  std::optional<FileServer> server;
  std::uint64_t key = 0;
  const auto name = [&key] { return cat("shardwire-memory-", key); };
  agree_on(bootstrap, size, [&] {
    if (rank != 0) return;
    file = make();
    std::random_device random;
    key = std::uint64_t{random()} << 32U | random();
    server.emplace(name(), file.get());
  });
  key = gather_values(bootstrap, size, key).front();
  agree_on(bootstrap, size, [&] {
    if (rank != 0) file = fetch_file(name(), limits);
  });
  return file;
}

}  // namespace sw::local
