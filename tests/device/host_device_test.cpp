
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <numeric>
#include <semaphore>
#include <set>
#include <thread>

#include "device/host/host_stream.hpp"
#include "device/workers.hpp"
#include "support/process.hpp"
#include "support/property.hpp"
#include "support/status.hpp"

namespace sw {
namespace {

using test::deadline;
using test::pick;

using test::error_of;

// Holds a stream up until it is opened.
class Gate {
 public:
  explicit Gate(Stream& stream) {
    HostStream::of(stream).run([open = open_] {
      EXPECT_TRUE(open->try_acquire_for(std::chrono::duration<double>(deadline())));
    });
  }
  void open() { open_->release(); }

 private:
  std::shared_ptr<std::binary_semaphore> open_ = std::make_shared<std::binary_semaphore>(0);
};

class HostStreams : public testing::Test {
 protected:
  void finish(Stream& stream) {
    const auto end = device->create_event();
    stream.record(*end);
    ASSERT_TRUE(end->wait_for(deadline()));
  }

  std::shared_ptr<Device> device = open_device({});
  std::unique_ptr<Event> event = device->create_event();
  std::unique_ptr<Stream> first = device->create_stream("first");
  std::unique_ptr<Stream> second = device->create_stream("second");
};

TEST_F(HostStreams, RunWorkInOrderAndFinishItWhenDestroyed) {
  std::vector<int> order;
  for (int i = 0; i < 1000; ++i) HostStream::of(*first).run([&order, i] { order.push_back(i); });
  first.reset();
  EXPECT_EQ(order.size(), 1000U);
  EXPECT_TRUE(std::is_sorted(order.begin(), order.end()));
}

TEST_F(HostStreams, AWaitHoldsToTheRecordItSawThoughTheEventMovesOnOrIsDestroyed) {
  EXPECT_TRUE(event->done());
  int value = 0;
  int seen = -1;
  Gate gate(*first);
  HostStream::of(*first).run([&] { value = 7; });
  first->record(*event);
  second->wait(*event);
  HostStream::of(*second).run([&] { seen = value; });
  EXPECT_FALSE(event->wait_for(0.02));
  device->default_stream().record(*event);
  EXPECT_TRUE(event->done());
  event.reset();
  gate.open();
  finish(*second);
  EXPECT_EQ(seen, 7);
}

TEST_F(HostStreams, AFailureSticksDropsLaterWorkAndTravelsWithEvents) {
  std::string dropped;
  HostStream::of(*first).run([] { fail(SW_ERROR_PEER, "first failure"); });
  HostStream::of(*first).enqueue([] { ADD_FAILURE(); },
                                 [&](const Error& e) { dropped = e.what(); });
  first->record(*event);
  second->wait(*event);
  HostStream::of(*second).run([] { ADD_FAILURE(); });
  EXPECT_EQ(error_of([&] { finish(*second); }), "first failure");
  EXPECT_EQ(error_of([&] { finish(*first); }), "first failure");
  EXPECT_EQ(error_of([&] { event->done(); }), "first failure");
  EXPECT_EQ(error_of([&] { device->default_stream().wait(*event); }), "first failure");
  EXPECT_EQ(dropped, "first failure");
}

TEST_F(HostStreams, TheDefaultStreamRunsAtOnceAndThrowsInsteadOfSticking) {
  HostStream& stream = HostStream::of(device->default_stream());
  EXPECT_EQ(error_of([&] { stream.run([] { fail(SW_ERROR_PEER, "now"); }); }), "now");
  std::thread::id ran;
  stream.run([&] { ran = std::this_thread::get_id(); });
  EXPECT_EQ(ran, std::this_thread::get_id());
}

TEST_F(HostStreams, QueuedKernelsKeepTheirOwnSpansAndOutliveTheirDevice) {
  std::vector<float> weights(100, 3);
  const std::vector<float> gradients(100, 2);
  double squares = 0;
  Gate gate(*first);
  {
    const auto other = open_device({});
    UpdateSegment segment;
    segment.weight = weights.data();
    segment.gradient = gradients.data();
    segment.count = 100;
    segment.coefficients = {UpdateRule::sgd, 1, 0, 0.5F};
    other->update(std::vector{segment}, *first);
    other->zero(weights.data(), 10 * sizeof(float), *first);
    other->sum_squares(std::vector<FloatSpan>{{weights.data(), 100}}, &squares, *first);
  }
  gate.open();
  finish(*first);
  EXPECT_EQ(squares, 90 * 4);
}

TEST_F(HostStreams, LeaveSignalsToTheCallersThreads) {
  sigset_t blocked;
  HostStream::of(*first).run([&] { pthread_sigmask(SIG_BLOCK, nullptr, &blocked); });
  finish(*first);
  EXPECT_TRUE(sigismember(&blocked, SIGINT));
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  EXPECT_FALSE(sigismember(&blocked, SIGINT));
}

TEST(HostDevice, CountsTheTiersApartAndItsBuffersOutliveIt) {
  auto device = open_device({});
  const auto ledger = device->ledger();
  Buffer small = device->allocate(1001, Tier::device);
  const Buffer large = device->allocate((4 << 20) + 1, Tier::device);
  const Buffer host = device->allocate(77, Tier::host);
  EXPECT_EQ(device->allocate(0, Tier::host).data(), nullptr);
  EXPECT_CONTAINS(error_of([&] { device->allocate(1ULL << 56, Tier::device); }), "64.0 PiB");
  device.reset();
  for (const Buffer* buffer : std::array<const Buffer*, 3>{&small, &large, &host}) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer->data()) % kBufferAlignment, 0U);
    std::fill_n(buffer->data(), buffer->size(), std::byte{1});
  }
  small = {};
  EXPECT_EQ((*ledger)[Tier::device].in_use(), large.size());
  EXPECT_EQ((*ledger)[Tier::device].peak(), large.size() + 1001);
  EXPECT_EQ((*ledger)[Tier::host].in_use(), 77U);
}

TEST(Workers, RefuseAnImpossibleNumberOfThreads) {
  EXPECT_CONTAINS(error_of([] { const Workers workers(0); }), "threads is 0");
  EXPECT_CONTAINS(error_of([] { const Workers workers(1025); }), "from 1 to 1024");
}

RC_GTEST_PROP(Workers, CoverARangeOnceInPiecesThatStartOnTheGrain, ()) {
  Workers workers(pick(1, 5));
  const auto count = pick<std::size_t>(0, 3000);
  const auto grain = pick<std::size_t>(1, 200);
  std::vector<int> visits(count);
  workers.for_ranges(count, grain, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) visits.at(i) += begin % grain == 0 ? 1 : 2;
  });
  RC_ASSERT(visits == std::vector<int>(count, 1));
}

TEST(Workers, ShareAJobServeSeveralCallersAndSurviveAnException) {
  Workers workers(3);
  std::atomic<int> inside = 0;
  workers.for_ranges(3, 1, [&](std::size_t, std::size_t) {
    ++inside;
    EXPECT_TRUE(test::eventually([&] { return inside == 3; }));
  });
  const auto call = [&] {
    for (int round = 0; round < 100; ++round) {
      const auto failing = [](std::size_t, std::size_t end) { require(end != 50, "last piece"); };
      EXPECT_EQ(error_of([&] { workers.for_ranges(50, 1, failing); }), "last piece");
      std::atomic<std::size_t> covered = 0;
      workers.for_ranges(999, 7,
                         [&](std::size_t begin, std::size_t end) { covered += end - begin; });
      EXPECT_EQ(covered, 999U);
    }
  };
  const std::jthread other(call);
  call();
}

// Runs every kernel over empty, tiny and large tensors, and returns all that they wrote.
auto run_kernels(int threads) {
  const std::vector<std::size_t> counts{0, 1, 63, 0, 0, 4096, 300001, 5, 4097, 270000, 0};
  const std::size_t total = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  std::vector<float> w(total), g(total), m(total), v(total);
  std::vector<std::uint16_t> rounded(total);
  for (std::size_t i = 0; i < total; ++i) g[i] = 1 / static_cast<float>(i % 1013 + 1);
  std::vector<FloatSpan> spans;
  std::vector<UpdateSegment> segments;
  std::size_t at = 0;
  for (const std::size_t count : counts) {
    const float rate = 0.01F * static_cast<float>(spans.size());
    spans.push_back({g.data() + at, count});
    segments.push_back({w.data() + at,
                        g.data() + at,
                        m.data() + at,
                        v.data() + at,
                        rounded.data() + at,
                        DType::bfloat16,
                        count,
                        {UpdateRule::adam, 1, 0, rate, 0.9F, 0.1F, 0.9F, 0.1F, 1, 1e-8F}});
    at += count;
  }
  Workers workers(threads);
  workers.copy(g.data(), w.data(), total * sizeof(float));
  workers.update(segments);
  EXPECT_EQ(std::count(v.begin(), v.end(), 0.0F), 0);
  workers.convert({rounded.data(), DType::bfloat16, g.data(), DType::float32, total, true, 3});
  const std::array<const void*, 3> sources{w.data(), m.data(), g.data()};
  workers.reduce({sources, DType::float32, g.data(), DType::float32, total, ReduceOp::avg});
  workers.zero(v.data() + 1, (total - 2) * sizeof(float));
  return std::tuple(workers.sum_squares(spans), w, g, m, v, rounded);
}

TEST(Workers, GiveTheSameBitsWithAnyNumberOfThreads) {
  const auto alone = run_kernels(1);
  EXPECT_EQ(std::get<0>(alone).size(), 1U + 1 + 1 + 74 + 1 + 2 + 66);
  for (const int threads : {2, 3, 7}) EXPECT_TRUE(run_kernels(threads) == alone) << threads;
}

// Zeros, of which only the two ends take memory of their own: the rest is one window over and over.
Buffer sparse_zeros(std::size_t bytes) {
  constexpr std::size_t kWindow = 4 << 20;
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  auto* data = static_cast<std::byte*>(
      mmap(nullptr, bytes, kAccess, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  const int window = memfd_create("window", MFD_CLOEXEC);
  require(data != MAP_FAILED && ftruncate(window, kWindow) == 0, "no room for the array");
  for (std::size_t at = kWindow; at + 2 * kWindow <= bytes; at += kWindow) {
    EXPECT_NE(mmap(data + at, kWindow, kAccess, MAP_SHARED | MAP_FIXED | MAP_POPULATE, window, 0),
              MAP_FAILED);
  }
  close(window);
  return {data, bytes, [=] { munmap(data, bytes); }};
}

TEST(Workers, AFingerprintChangesWithAnyByteButNotWithTheThreads) {
  std::vector<std::byte> bytes(3'000'001);
  const std::vector<ByteSpan> spans{{bytes.data(), 7}, {}, {bytes.data() + 7, bytes.size() - 7}};
  Workers one(1);
  Workers three(3);
  std::set<std::uint64_t> seen;
  for (const std::size_t at : {0, 6, 7, 65'542, 65'543, 1'500'000, 3'000'000}) {
    bytes[at] = std::byte{1};
    EXPECT_EQ(one.fingerprint(spans), three.fingerprint(spans));
    EXPECT_TRUE(seen.insert(three.fingerprint(spans)).second) << at;
    bytes[at] = std::byte{0};
  }
}

TEST(LargeWorkers, ReachElementsBeyondTwoToThe31) {
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 4099;
  const Buffer gradients = sparse_zeros(kCount * sizeof(float));
  const Buffer weights = sparse_zeros(kCount * sizeof(float));
  auto* g = reinterpret_cast<float*>(gradients.data());
  auto* w = reinterpret_cast<float*>(weights.data());
  g[5] = 3;
  g[kCount - 4000] = 12;
  g[kCount - 1] = 4;
  for (const int threads : {1, 3}) {
    Workers workers(threads);
    const std::vector<double> sums = workers.sum_squares(std::array{FloatSpan{g, kCount}});
    EXPECT_EQ(std::accumulate(sums.begin(), sums.end(), 0.0), 169);
    workers.convert({g, DType::float32, w, DType::float32, kCount, false, 4});
    workers.update(std::array{UpdateSegment{
        w, g, nullptr, nullptr, nullptr, DType::bfloat16, kCount, {UpdateRule::sgd, 1, 0, 1}}});
    EXPECT_EQ((std::array{w[5], w[kCount - 4000], w[kCount - 2], w[kCount - 1]}),
              (std::array{-2.25F, -9.0F, 0.0F, -3.0F}));
  }
}

}  // namespace
}  // namespace sw
