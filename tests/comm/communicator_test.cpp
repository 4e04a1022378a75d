// What the layers above use, and the C API does not reach.

#include "api/boundary.hpp"
#include "comm/calls/call.hpp"
#include "device/host/host_stream.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

using api::guard;

TEST(GradientReduceScatter, SumsIntoFloat32AndAdds) {
  run_ranks(4, [](const Rank& self) {
    Communicator& comm = *self.comm->comm;
    constexpr std::uint16_t kOne = 0x3f80;
    constexpr std::uint16_t k256 = 0x4380;
    for (const std::size_t count : {5, 100003}) {
      std::vector<std::uint16_t> own(4 * count, self.rank == 0 ? k256 : kOne);
      const DeviceArray<std::uint16_t> shared(self.comm, own);
      std::vector<float> recv(count, -1);
      Collective gradient{.kind = CollectiveKind::reduce_scatter,
                          .send = shared.data(),
                          .recv = recv.data(),
                          .count = count,
                          .type = DType::bfloat16,
                          .widen = true};
      comm.submit({&gradient, 1}, comm.device().default_stream());
      EXPECT_TRUE(recv == std::vector<float>(count, 259));
      gradient.send = own.data();
      gradient.op = ReduceOp::avg;
      gradient.add = true;
      comm.submit({&gradient, 1}, comm.device().default_stream());
      EXPECT_TRUE(recv == std::vector<float>(count, 259 + 64.75F));
    }
  });
}

TEST(HostChannel, GathersTextsOfAnyLength) {
  run_ranks(3, [](const Rank& self) {
    const std::vector<std::string> texts{"", std::string(700000, 'x'), std::string("a\0b", 3)};
    EXPECT_TRUE(self.comm->comm->host_all_gather(texts[self.rank], {"texts"}) == texts);
  });
}

TEST(HostChannel, AgreesOnTheLowestRanksErrorAndStaysUsable) {
  run_ranks(3, [](const Rank& self) {
    const auto work = [&] {
      if (self.rank > 0) fail(self.rank == 1 ? SW_ERROR_MEMORY : SW_ERROR_SYSTEM, "no room");
    };
    EXPECT_FAILS(guard([&] { self.comm->comm->agree({"work"}, work); }), SW_ERROR_MEMORY,
                 "rank 1: no room");
    EXPECT_OK(sw_barrier(self.comm, nullptr));
  });
}

TEST(Labels, MustAgreeAndShowInTheReport) {
  run_ranks(2, [](const Rank& self) {
    Communicator& comm = *self.comm->comm;
    int value = 0;
    const auto call = [&](const std::string& subject) {
      comm.host_all_reduce(&value, 1, DType::int32, ReduceOp::max, {subject, "keep in step"});
    };
    call("blocks.6");
    const sw_status status = guard([&] { call(cat("blocks.", 7 + self.rank)); });
    for (const char* text : {"of \"blocks.7\", rank 1", "of \"blocks.8\"; keep in step",
                             "call 1, all_reduce(1 x int32, max) of \"blocks.6\""}) {
      EXPECT_FAILS(status, SW_ERROR_MISMATCH, text);
    }
  });
}

TEST(Streams, ThatDropACallFailEveryRank) {
  run_ranks(2, [](const Rank& self) {
    Communicator& comm = *self.comm->comm;
    const std::unique_ptr<Stream> stream = comm.device().create_stream("test");
    if (self.rank == 1) HostStream::of(*stream).run([] { fail(SW_ERROR_SYSTEM, "disk on fire"); });
    const sw_status status = guard([&] {
      comm.submit({}, *stream);
      comm.synchronize(*stream);
    });
    EXPECT_FAILS(status, self.rank == 1 ? SW_ERROR_SYSTEM : SW_ERROR_PEER, "disk on fire");
    comm.drain(*stream);
  });
}

TEST(Signatures, OfGroupsDifferInAnyMemberAndSurviveLongSubjects) {
  std::vector<Collective> group(500, {.kind = CollectiveKind::all_gather, .count = 4});
  const Signature first = sign(group, {});
  group.back().count = 5;
  const Signature second = sign(group, {});
  EXPECT_FALSE(first.matches(second));
  EXPECT_CONTAINS(mismatch_error(0, first, 1, second, nullptr).what(), "in a later part");

  const std::string subject(5000, 'u');
  EXPECT_FALSE(sign(group, {subject + "0"}).matches(sign(group, {subject + "1"})));
  EXPECT_TRUE(describe(sign(group, {subject})).ends_with("uu..."));
}

}  // namespace
}  // namespace sw::test
