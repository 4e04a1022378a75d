// Ranks on one machine meet at rank 0, on a socket that is named for the job. Rank 0 gives the name
// up before it answers, so the job's next communicator can use it again.
#include <poll.h>
#include <shardwire/types.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "comm/meeting/bootstrap.hpp"
#include "comm/meeting/local_socket.hpp"

namespace sw {
namespace {

using local::Descriptor;
using local::Outcome;

constexpr std::uint64_t kMagic = 0x6572697764726873;
constexpr std::int32_t kVersion =
    SW_VERSION_MAJOR * 1000000 + SW_VERSION_MINOR * 1000 + SW_VERSION_PATCH;
constexpr std::size_t kMaxFrame = std::size_t{1} << 30U;
constexpr std::size_t kAbsentShown = 16;
// Rank 0 knows who is missing, so the others wait a little longer, for its report.
constexpr double kGraceSeconds = 2;
constexpr const char* kNoSibling =
    "two jobs have this name, and another process started rank 0; give each job its own name or "
    "MASTER_PORT";

struct Hello {
  std::uint64_t magic = kMagic;
  std::uint64_t token = 0;
  std::int32_t version = kVersion;
  std::int32_t rank = 0;
  std::int32_t size = 0;
  std::int32_t pid = getpid();
  std::int32_t parent = getppid();
  std::int32_t padding = 0;
};

// The header before data, or before the message of a failure.
struct Frame {
  std::int64_t status = SW_OK;
  std::uint64_t bytes = 0;
};

// Ranks of two releases are told that their versions differ only if both derive the same name.
// Otherwise each waits for the other until its timeout.
std::string socket_name(const JobOptions& job) {
  return cat("shardwire-", geteuid(), "-", hash_text(job.name));
}

void send_failure(const Descriptor& socket, const Error& error) {
  const Frame frame{error.status(), std::strlen(error.what())};
  const std::string bytes =
      std::string(reinterpret_cast<const char*>(&frame), sizeof frame) + error.what();
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

class UnixBootstrap final : public Bootstrap {
 public:
  explicit UnixBootstrap(const JobOptions& job)
      : job_(job),
        hello_{.token = hash_text(job.token), .rank = job.rank, .size = job.size},
        links_(job.rank == 0 ? static_cast<std::size_t>(job.size) : 1),
        joined_(links_.size(), hello_) {
    telling_others([&] { job_.rank == 0 ? admit_all() : join(); });
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    const std::size_t total = bytes * static_cast<std::size_t>(job_.size);
    telling_others([&] {
      const Deadline deadline(job_.limits.timeout + (job_.rank == 0 ? 0 : kGraceSeconds));
      if (job_.rank != 0) {
        send_to(0, mine, bytes, deadline);
        receive_from(0, all, total, deadline);
        return;
      }
      auto* parts = static_cast<char*>(all);
      std::copy_n(static_cast<const char*>(mine), bytes, parts);
      for (std::size_t rank = 1; rank < links_.size(); ++rank) {
        receive_from(rank, parts + rank * bytes, bytes, deadline);
      }
      for (std::size_t rank = 1; rank < links_.size(); ++rank) send_to(rank, all, total, deadline);
    });
  }

 private:
  template <class Work>
  void telling_others(const Work& work) {
    try {
      work();
    } catch (const Error& error) {
      const bool names_a_rank = std::string_view(error.what()).starts_with("rank");
      const Error told(error.status(),
                       names_a_rank ? error.what() : cat("rank ", job_.rank, ": ", error.what()));
      for (const Descriptor& link : links_) {
        if (link) send_failure(link, told);
      }
      throw;
    }
  }

  void expect(Outcome outcome, std::size_t rank) const {
    if (outcome == Outcome::closed) {
      fail(SW_ERROR_PEER, "rank ", rank, " exited or gave up while the job was starting");
    }
    if (outcome == Outcome::late) {
      fail(SW_ERROR_TIMEOUT, "rank ", rank, " has not answered for ", job_.limits.timeout,
           " s while the job was starting");
    }
  }

  // A closed link is no error yet: the next receive may find the peer's reason in it.
  void send_to(std::size_t rank, const void* data, std::size_t bytes, const Deadline& deadline) {
    const Frame frame{SW_OK, bytes};
    Outcome outcome = send_all(links_[rank], &frame, sizeof frame, deadline, job_.limits);
    if (outcome == Outcome::done) {
      outcome = send_all(links_[rank], data, bytes, deadline, job_.limits);
    }
    if (outcome == Outcome::late) expect(outcome, rank);
  }

  void receive_from(std::size_t rank, void* data, std::size_t bytes, const Deadline& deadline) {
    Frame frame;
    expect(receive_all(links_[rank], &frame, sizeof frame, deadline, job_.limits), rank);
    if (frame.status != SW_OK) {
      std::string message(std::min(frame.bytes, kMaxFrame), '\0');
      expect(receive_all(links_[rank], message.data(), message.size(), deadline, job_.limits),
             rank);
      throw Error(static_cast<sw_status>(frame.status), message);
    }
    if (frame.bytes != bytes) {
      fail(SW_ERROR_MISMATCH, "rank ", rank, " is at another step of starting the job");
    }
    expect(receive_all(links_[rank], data, bytes, deadline, job_.limits), rank);
  }

  void join() {
    const Deadline deadline(job_.limits.timeout);
    std::chrono::milliseconds nap{1};
    while (!(links_[0] = local::connect_to(socket_name(job_)))) {
      job_.limits.check_cancel();
      if (deadline.expired()) fail(SW_ERROR_TIMEOUT, "rank 0 has", not_arrived());
      std::this_thread::sleep_for(nap);
      nap = std::min(nap * 2, kPollInterval);
    }
    const Deadline answer(job_.limits.timeout + kGraceSeconds);
    send_all(links_[0], &hello_, sizeof hello_, answer, job_.limits);
    receive_from(0, nullptr, 0, answer);
  }

  void admit_all() {
    const Deadline deadline(job_.limits.timeout);
    wait_for_all(deadline);
    for (std::size_t rank = 1; rank < links_.size(); ++rank) send_to(rank, nullptr, 0, deadline);
  }

  void wait_for_all(const Deadline& deadline) {
    const Descriptor listener = local::listen_on(socket_name(job_));
    if (!listener) {
      // Tell the rank 0 that has the name, or it would take this job's ranks for its own.
      if (const Descriptor other = local::connect_to(socket_name(job_))) {
        send_all(other, &hello_, sizeof hello_, deadline, job_.limits);
      }
      fail(SW_ERROR_PEER, "another rank 0 is starting the job \"", job_.name,
           "\" on this machine; give each job its own name or MASTER_PORT");
    }
    std::vector<Descriptor> callers;
    while (absent() > 0) {
      job_.limits.check_cancel();
      if (deadline.expired()) fail(SW_ERROR_TIMEOUT, absent_ranks(), not_arrived(), last_refusal_);

      std::vector<pollfd> watched;
      for (const Descriptor& link : links_) watched.push_back({link.get(), POLLIN, 0});
      for (const Descriptor& caller : callers) watched.push_back({caller.get(), POLLIN, 0});
      watched.push_back({listener.get(), POLLIN, 0});
      poll(watched.data(), watched.size(), static_cast<int>(kPollInterval.count()));

      // A rank that has joined says nothing more until it is answered, unless it gives up.
      for (std::size_t rank = 1; rank < links_.size(); ++rank) {
        if (watched[rank].revents != 0) receive_from(rank, nullptr, 0, deadline);
      }
      for (std::size_t i = 0; i < callers.size(); ++i) {
        if (watched[links_.size() + i].revents != 0) admit_or_refuse(std::move(callers[i]));
      }
      std::erase_if(callers, [](const Descriptor& caller) { return !caller; });
      while (Descriptor caller = local::accept_from(listener)) callers.push_back(std::move(caller));
    }
  }

  void admit_or_refuse(Descriptor caller) {
    Hello hello;
    if (recv(caller.get(), &hello, sizeof hello, 0) != sizeof hello || hello.magic != kMagic)
      return;
    const std::string objection = object_to(hello);
    if (!objection.empty()) {
      refuse(std::move(caller), hello, objection);
      return;
    }
    const auto rank = static_cast<std::size_t>(hello.rank);
    const bool taken = rank == 0 || links_[rank];
    if (taken && is_sibling(hello) == is_sibling(joined_[rank])) {
      // Nothing tells which of the two belongs here, so going on could mix two jobs.
      const std::string message = cat("rank ", hello.rank, " joined the job \"", job_.name,
                                      "\" twice; give each job its own name or MASTER_PORT");
      send_failure(caller, {SW_ERROR_MISMATCH, message});
      throw Error(SW_ERROR_MISMATCH, message);
    }
    if (taken) keep_only_siblings();
    if (contested_ && !is_sibling(hello)) {
      refuse(std::move(caller), hello, kNoSibling);
      return;
    }
    links_[rank] = std::move(caller);
    joined_[rank] = hello;
  }

  [[nodiscard]] bool is_sibling(const Hello& hello) const { return hello.parent == hello_.parent; }

  // Once two jobs are known to share the name, only a rank's parent tells whose it is.
  void keep_only_siblings() {
    contested_ = true;
    for (std::size_t rank = 1; rank < links_.size(); ++rank) {
      if (links_[rank] && !is_sibling(joined_[rank])) {
        refuse(std::move(links_[rank]), joined_[rank], kNoSibling);
      }
    }
  }

  void refuse(Descriptor caller, const Hello& hello, const std::string& objection) {
    const std::string refusal = cat("rank ", hello.rank, " (pid ", hello.pid,
                                    ") was refused by the job \"", job_.name, "\": ", objection);
    send_failure(caller, {SW_ERROR_MISMATCH, refusal});
    last_refusal_ = "; " + refusal;
  }

  [[nodiscard]] std::string object_to(const Hello& hello) const {
    if (hello.version != kVersion) return "it runs another version of Shardwire than rank 0";
    if (hello.token != hello_.token) return "its token differs from rank 0's";
    if (hello.size != job_.size || hello.rank < 0 || hello.rank >= job_.size) {
      return cat("its world size is ", hello.size, ", but rank 0's is ", job_.size);
    }
    return "";
  }

  [[nodiscard]] std::size_t absent() const {
    return static_cast<std::size_t>(
        std::count_if(links_.begin() + 1, links_.end(), [](const auto& link) { return !link; }));
  }

  [[nodiscard]] std::string absent_ranks() const {
    std::string text;
    for (std::size_t rank = 1, shown = 0; rank < links_.size() && shown < kAbsentShown; ++rank) {
      if (!links_[rank]) text += cat(shown++ == 0 ? "" : ", ", "rank ", rank);
    }
    if (absent() > kAbsentShown) text += cat(" and ", absent() - kAbsentShown, " more");
    return text + (absent() == 1 ? " has" : " have");
  }

  [[nodiscard]] std::string not_arrived() const {
    return cat(" not arrived at the job \"", job_.name, "\" after ", job_.limits.timeout,
               " s; start every rank with the same job name and the same version of Shardwire, and "
               "set SHARDWIRE_ADDR if they are on several machines");
  }

  JobOptions job_;
  Hello hello_;
  std::vector<Descriptor> links_;  // By rank. Ranks other than 0 have only the first.
  std::vector<Hello> joined_;      // On rank 0: who is at each link.
  bool contested_ = false;
  std::string last_refusal_;
};

}  // namespace

std::unique_ptr<Bootstrap> meet_on_this_machine(const JobOptions& job) {
  return std::make_unique<UnixBootstrap>(job);
}

}  // namespace sw
