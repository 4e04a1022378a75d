#pragma once

#include <shardwire/comm.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/counters.hpp"
#include "base/error.hpp"
#include "comm/calls/collective.hpp"
#include "device/device.hpp"

namespace sw {

// Where a communicator that was split from another comes from. Any other has no `ranks`.
struct Origin {
  std::uint64_t job = 0;           // The same for all that descend from one communicator.
  std::vector<std::size_t> ranks;  // Its ranks, as that one numbers them.
};

// The ranks of a job. Calls are numbered as they are made and pair up across ranks in that order,
// whatever their streams. A communication failure poisons it: each later call throws the first
// error.
class Communicator {
 public:
  static std::shared_ptr<Communicator> create(const sw_comm_config& config);
  // Null for a negative color.
  std::shared_ptr<Communicator> split(int color, int key);
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Device& device() const;
  [[nodiscard]] const Origin& origin() const;
  // Each rank's machine. Machines are numbered in the order of their first ranks.
  [[nodiscard]] std::vector<int> machines() const;

  // Device-tier memory that the transport uses with no extra copy, counted in the device's ledger.
  // Its content is undefined. Zero bytes give an empty buffer.
  Buffer allocate(std::size_t bytes);
  // Whether the settings ask for gathers to land in such memory.
  [[nodiscard]] bool registers() const;
  // Where the settings ask for it, zeroes new memory from allocate() and lets peers' GPUs reach
  // into it. Ranks must then use it at the same offsets in each call, which is checked. Collective.
  void make_window(const Buffer& memory, const Label& label);

  // Runs checked collectives as one call, in stream order. When it has ended on `stream`, no peer
  // touches this rank's buffers any more.
  void submit(std::span<const Collective> group, Stream& stream, const Label& label = {});

  // Runs checked messages together, in stream order. They are sorted by lane, and no peer is this
  // rank.
  void submit_messages(std::span<const Message> messages, Stream& stream);

  // Lets later calls run in these teams. Collective.
  void connect(const Teams& teams, const Label& label);
  // Has the transport set up now what these calls will need, which may take device memory and
  // wait for peers. Collective.
  void warm_up(Workload workload, const Label& label);

  // Takes a call number for a call that this rank refused.
  void refuse(const std::string& reason) noexcept;
  // The same for a message, unless its peer is no other rank. Only its peer and direction count.
  void refuse(const std::string& reason, const Message& message) noexcept;

  // The host channel: small blocking calls on host memory, on every back end. Before one returns,
  // every earlier call is known to match across ranks.
  void host_all_gather(const void* mine, void* all, std::size_t bytes, const Label& label);
  void host_all_reduce(void* values, std::size_t count, DType type, ReduceOp op,
                       const Label& label);
  // Returns each rank's text. Their lengths may differ.
  std::vector<std::string> host_all_gather(const std::string& mine, const Label& label);

  // turns.cpp has the calls from here to `join`, for ranks that take different paths.

  // How many calls this rank has made, which is the same at one point of every rank's order.
  [[nodiscard]] std::uint64_t calls() const;
  // Calls whose labels have no precedence get this one from now on.
  void set_precedence(Precedence precedence);
  // A call of the host channel. If it is overruled, it returns the precedence that did so.
  std::optional<Precedence> offer(const Collective& collective, const Label& label);

  // Takes part in what other ranks are doing with a model, whose call has overruled an idle one.
  using Server = std::function<void(Precedence, Stream&)>;
  // An empty server removes the model.
  void set_server(std::uint32_t model, Server server);
  // Makes the call as an idle one. If other ranks want a pass instead, it takes part in that, and
  // returns false.
  bool offer_or_serve(const Collective& collective, Label label, Stream& stream);
  // Takes part in the other ranks' passes until all have come here.
  void join(const Label& label, Stream& stream);

  // Runs `work`. If it throws on any rank, every rank throws the lowest such rank's error, naming
  // that rank. The communicator stays usable.
  void agree(const Label& label, const std::function<void()>& work);

  // Block until the work has ended, or throw once the communicator is poisoned.
  void wait(Event& event);
  void synchronize(Stream& stream);
  // For destructors: waits until nothing on `stream` can touch memory any more, poisoned or not.
  void drain(Stream& stream) noexcept;

  // Poisons the communicator on every rank. Any thread.
  void abort(const Error& error) noexcept;
  // For as long as the result lives, this one's poison also poisons `wider`, after `preface`.
  [[nodiscard]] std::shared_ptr<const void> pass_failures_to(Communicator& wider,
                                                             std::string preface);
  // Throws the poison, if there is any. Any thread.
  void check() const;
  // As check(), and also finds a rank that has died while no call waits for it.
  void probe() const;
  // Lets queued calls end and leaves the job. Later calls throw; buffers stay valid.
  void close() noexcept;
  // After close(): whether NCCL is still inside a call on the caller's ncclComm_t.
  [[nodiscard]] bool keeps_borrowed() const;

  [[nodiscard]] sw_comm_info info() const;
  [[nodiscard]] Counters counters() const;
  // What this rank has sent to other machines. NCCL does not tell, so there it is an estimate.
  [[nodiscard]] std::uint64_t bytes_between_machines() const;

 private:
  struct State;
  explicit Communicator(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace sw
