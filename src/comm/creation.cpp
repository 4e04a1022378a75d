// Making a communicator: meeting the other ranks, and choosing the device and the transports.
#include <algorithm>
#include <cstring>
#include <optional>
#include <random>

#include "base/config.hpp"
#include "comm/communicator_state.hpp"
#include "comm/meeting/interfaces.hpp"
#include "comm/meeting/launcher.hpp"
#include "device/share.hpp"
#include "device/workers.hpp"

namespace sw {
namespace {

class Alone final : public Bootstrap {
 public:
  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(all, mine, bytes);
  }
};

class CallersAllGather final : public Bootstrap {
 public:
  explicit CallersAllGather(const sw_comm_config& config)
      : function_(config.allgather), user_(config.allgather_user), limits_{0, config.cancel} {}

  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    limits_.check_cancel();
    const std::int32_t result = function_(user_, mine, all, static_cast<std::int64_t>(bytes));
    if (result != 0) fail(SW_ERROR_CALLBACK, "the allgather callback returned ", result);
  }

 private:
  sw_allgather_fn function_;
  void* user_;
  WaitLimits limits_;
};

// The bootstrap of one color, carried by the parent. Colors need different numbers of steps, and
// each step is a call of the whole parent, so ranks that are through keep stepping until all are.
class SplitBootstrap final : public Bootstrap {
 public:
  SplitBootstrap(Communicator& parent, std::vector<std::size_t> members)
      : parent_(parent), members_(std::move(members)) {}

  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    const std::vector<std::string> steps =
        step(kWorking + std::string(static_cast<const char*>(mine), bytes));
    auto* next = static_cast<char*>(all);
    for (const std::size_t member : members_) {
      if (steps[member].size() != bytes + 1) {
        fail(SW_ERROR_PEER, "rank ", member, " gave up on the split");
      }
      next += steps[member].copy(next, bytes, 1);
    }
  }

  void finish() {
    const auto working = [](const std::string& other) { return !other.empty(); };
    while (std::ranges::any_of(step(""), working)) {
    }
  }

 private:
  static constexpr char kWorking = '+';

  std::vector<std::string> step(const std::string& mine) {
    return parent_.host_all_gather(mine, {"split"});
  }

  Communicator& parent_;
  std::vector<std::size_t> members_;
};

std::unique_ptr<Bootstrap> meet(const sw_comm_config& config, const JobOptions& job) {
  if (job.size == 1) return std::make_unique<Alone>();
  if (config.allgather != nullptr) return std::make_unique<CallersAllGather>(config);
  return job.address.empty() ? meet_on_this_machine(job) : meet_at_address(job);
}

DeviceOptions device_options(const sw_comm_config& config, const Settings& settings) {
  require(config.device == SW_DEVICE_HOST || config.device == SW_DEVICE_CUDA, config.device,
          " is not an sw_device_kind");
  require(config.device_index >= SW_AUTO, "device_index is ", config.device_index,
          ", but SW_AUTO or an index is expected");
  check_threads(config.threads);
  require(config.nccl_comm == nullptr || config.device == SW_DEVICE_CUDA,
          "nccl_comm needs SW_DEVICE_CUDA");
  DeviceOptions options;
  options.kind = static_cast<DeviceKind>(config.device);
  options.index = config.device_index;
  options.threads = config.threads == SW_AUTO ? settings.threads : config.threads;
  return options;
}

bool is_network(TransportChoice transport) {
  return transport == TransportChoice::tcp || transport == TransportChoice::ucx;
}

// What each rank tells the others first. The version comes first and the struct's size never
// changes, so that any two releases can compare versions.
struct Introduction {
  std::array<std::int32_t, 3> version{SW_VERSION_MAJOR, SW_VERSION_MINOR, SW_VERSION_PATCH};
  std::int32_t rank = 0;
  std::int32_t size = 0;
  DeviceKind device = DeviceKind::host;
  TransportChoice transport = TransportChoice::automatic;
  std::int16_t borrows = 0;
  std::int16_t sums_by_machine = 0;
  Member member;

  [[nodiscard]] std::string terms() const {
    return cat("Shardwire ", version[0], ".", version[1], ".", version[2], ", world size ", size,
               device == DeviceKind::cuda ? ", device cuda" : ", device host",
               is_network(transport) ? cat(", SHARDWIRE_TRANSPORT=", name_of(transport)) : "",
               sums_by_machine != 0 ? ", SHARDWIRE_SUM_ORDER=machine" : "",
               borrows != 0 ? ", the caller's NCCL communicator" : "");
  }
};

Roster introduce(const Membership& membership, Bootstrap& bootstrap) {
  const std::vector<Introduction> all = gather_values(
      bootstrap, membership.size,
      Introduction{.rank = membership.rank,
                   .size = membership.size,
                   .device = membership.device.kind,
                   .transport = membership.settings.transport,
                   .borrows = membership.borrowed_nccl != nullptr,
                   .sums_by_machine = membership.settings.sum_order == SumOrder::machine,
                   .member = Member::self(membership.settings.machine)});
  Roster roster{membership.rank, {}};
  const std::string terms = all.front().terms();
  for (const Introduction& other : all) {
    if (other.rank != roster.size()) {
      fail(SW_ERROR_MISMATCH, "rank ", other.rank, " is at position ", roster.size(),
           " of the allgather; it must give the ranks' bytes in rank order");
    }
    if (other.terms() != terms) {
      fail(SW_ERROR_MISMATCH, "ranks differ: rank 0 has ", terms, "; rank ", other.rank, " has ",
           other.terms());
    }
    roster.members.push_back(other.member);
  }
  return roster;
}

// Whether host data crosses the network.
bool needs_network(const Membership& membership, const Roster& roster) {
  const bool spread = roster.local_size() < roster.size();
  require(!spread || membership.settings.transport != TransportChoice::shm,
          "SHARDWIRE_TRANSPORT is shm, but the ranks are on several machines");
  require(membership.settings.transport != TransportChoice::nccl ||
              membership.device.kind == DeviceKind::cuda,
          "SHARDWIRE_TRANSPORT is nccl, but the communicator's device is the host");
  return spread || is_network(membership.settings.transport);
}

}  // namespace

void Communicator::State::connect(Bootstrap& bootstrap) {
  channel = std::make_shared<Channel>(introduce(membership, bootstrap), membership.limits);
  const Roster& roster = channel->health().roster();
  if (!membership.placed) {
    membership.device.share = std::make_shared<const MachineShare>(
        gather_texts(bootstrap, membership.size, Claim::self().encode()), membership.rank);
    if (roster.local_size() < roster.size()) net::share_sources(bootstrap, membership.size);
  }
  bool network = false;
  agree_on(bootstrap, membership.size, [&] {
    network = needs_network(membership, roster);
    if (!membership.placed) {
      membership.device.local_rank = roster.local_rank();
      membership.device.timeline = trace::open(membership.rank);
      membership.placed = true;
    }
    device = open_device(membership.device);
  });

  const TransportContext context{membership.settings, channel->health(), *device};
  std::unique_ptr<HostTransport> opened =
      network ? make_network_transport(context, bootstrap) : make_shm_transport(context, bootstrap);
  HostTransport& host = *opened;
  channel->open(std::move(opened));
  transport_name = host.name();
#ifdef SHARDWIRE_WITH_CUDA
  if (device->kind() == DeviceKind::cuda) {
    try {
      checker = make_queue_stream("checks");
      device_transport = make_nccl_transport(context, bootstrap, host, membership.borrowed_nccl);
    } catch (...) {
      channel->health().raise(current_error());
    }
    transport_name = device_transport->name();
    if (roster.local_size() < roster.size())
      traffic.follow_rings(roster.machine_numbers(), roster.rank);
  }
#endif
  log_info(roster.describe(membership.rank), " joined ", membership.size, " ranks over ",
           transport_name, ", with ", device->workers().threads(), " threads");
}

void Communicator::State::disconnect() noexcept {
  if (device_transport) device_transport->drain();
  // Peers must hear first that this rank has left, since ending the device transport waits for
  // them.
  if (channel) channel->close();
  if (device_transport) keeps_borrowed = device_transport->keeps_borrowed();
  device_transport.reset();
  checker.reset();
}

std::shared_ptr<Communicator> Communicator::create(const sw_comm_config& config) {
  const Settings settings = Settings::from_environment();
  const JobOptions job = resolve_job(config, settings);
  auto state = std::make_unique<State>(Membership{.rank = job.rank,
                                                  .size = job.size,
                                                  .limits = job.limits,
                                                  .settings = settings,
                                                  .device = device_options(config, settings),
                                                  .borrowed_nccl = config.nccl_comm});
  job.limits.check_cancel();
  state->connect(*meet(config, job));
  return std::shared_ptr<Communicator>(new Communicator(std::move(state)));
}

std::shared_ptr<Communicator> Communicator::split(int color, int key) {
  struct Choice {
    std::int32_t color;
    std::int32_t key;
    std::uint64_t job;
    std::size_t first_rank;  // In the communicator that all others descend from.
  };
  Origin& from = state_->membership.origin;
  if (from.job == 0) {
    std::random_device source;
    from.job = std::uniform_int_distribution<std::uint64_t>(1)(source);
  }
  const auto place = static_cast<std::size_t>(rank());
  const Choice mine{color, key, from.job, from.ranks.empty() ? place : from.ranks[place]};
  std::vector<Choice> choices(static_cast<std::size_t>(size()));
  host_all_gather(&mine, choices.data(), sizeof mine, {"split"});

  std::vector<std::size_t> members;
  for (std::size_t other = 0; other < choices.size(); ++other) {
    if (choices[other].color == color) members.push_back(other);
  }
  std::ranges::stable_sort(members, {}, [&](std::size_t other) { return choices[other].key; });

  // The child keeps the parent's place on the machine: its device and its share of the cores.
  Membership membership = state_->membership;
  membership.rank = static_cast<int>(std::ranges::find(members, rank()) - members.begin());
  membership.size = static_cast<int>(members.size());
  membership.borrowed_nccl = nullptr;
  membership.origin = {choices[0].job, {}};
  for (const std::size_t member : members)
    membership.origin.ranks.push_back(choices[member].first_rank);

  SplitBootstrap bootstrap(*this, std::move(members));
  std::shared_ptr<Communicator> child;
  std::optional<Error> failure;
  try {
    if (color >= 0) {
      auto state = std::make_unique<State>(std::move(membership));
      state->connect(bootstrap);
      child.reset(new Communicator(std::move(state)));
    }
  } catch (...) {
    failure = current_error();
  }
  bootstrap.finish();
  agree({"split"}, [&] {
    if (failure) throw Error(*failure);
  });
  return child;
}

}  // namespace sw
