// The parts of the rendezvous that need no socket.
#include <array>

#include "comm/meeting/handshake.hpp"
#include "comm/meeting/interfaces.hpp"
#include "support/property.hpp"
#include "support/status.hpp"

namespace sw::net {
namespace {

using test::error_of;

RC_GTEST_PROP(Frames, SurviveAnyCuttingOfTheStream, (const std::vector<std::string>& payloads)) {
  std::string stream;
  for (const std::string& payload : payloads) stream += encode(FrameType::gather, payload);
  FrameParser parser;
  std::vector<std::string> got;
  for (std::size_t at = 0, piece = 0; at < stream.size(); at += piece) {
    piece = test::pick<std::size_t>(1, 200);
    parser.feed(std::string_view(stream).substr(at, piece));
    while (const auto frame = parser.next()) got.push_back(frame->payload);
  }
  RC_ASSERT(got == payloads);
}

TEST(Frames, AreRefusedOnTheirHeaderAlone) {
  const auto refusal = [](std::string_view bytes) {
    FrameParser parser;
    parser.feed(bytes);
    return error_of([&] { parser.next(); });
  };
  const std::string longest(kMaxStrangerBytes, 'x');
  EXPECT_EQ(refusal(encode(FrameType::join, longest)), "no error");
  EXPECT_CONTAINS(refusal(encode(FrameType::join, longest + "x").substr(0, 8)), "passes the limit");
  EXPECT_CONTAINS(refusal("G"), "not Shardwire's protocol");
  EXPECT_CONTAINS(refusal("SWR\x7f...."), "unknown type 127");
  EXPECT_CONTAINS(error_of([] { FieldReader(FieldWriter().number(~0ULL).bytes()).text(); }),
                  "ends in the middle");
}

class Handshake : public testing::Test {
 protected:
  Challenger::Verdict judge(std::string_view join, const Challenger& by) const {
    return by.judge(
        join, host_, [&](int) { return key_; }, [](int rank) { return rank == 2 ? "pid 9" : ""; });
  }
  std::string refusal(const Introduction& joiner, const Key& key) const {
    const auto verdict = judge(Responder(challenger_.challenge(), joiner, key).join(), challenger_);
    return verdict.type == FrameType::refusal ? verdict.payload : "admitted";
  }

  const std::string token_ = "a token that nobody may overhear";
  const Key key_ = key_from_token(token_);
  const Introduction host_{"1.2.3", "secret project", 0, 4, "pid 7 on a"};
  const Introduction joiner_{"1.2.3", "secret project", 1, 4, "pid 8 on b", 6};
  const Challenger challenger_;
};

TEST_F(Handshake, AdmitsAHolderOfTheTokenWithoutSendingIt) {
  const Responder responder(challenger_.challenge(), joiner_, key_);
  const auto verdict = judge(responder.join(), challenger_);
  ASSERT_EQ(verdict.type, FrameType::welcome);
  EXPECT_EQ(verdict.joiner.who, joiner_.who);
  EXPECT_EQ(verdict.joiner.parent, joiner_.parent);
  EXPECT_EQ(responder.accept(verdict.payload), host_.who);
  const std::string wire = challenger_.challenge() + responder.join() + verdict.payload;
  EXPECT_EQ(wire.find(token_), std::string::npos);
  EXPECT_EQ(wire.find(std::string(key_.begin(), key_.end())), std::string::npos);
}

TEST_F(Handshake, ProofsServeOnlyOneConnection) {
  const Responder first(challenger_.challenge(), joiner_, key_);
  EXPECT_EQ(judge(first.join(), Challenger()).type, FrameType::refusal);
  const Responder second(challenger_.challenge(), joiner_, key_);
  const std::string welcome = judge(first.join(), challenger_).payload;
  EXPECT_CONTAINS(error_of([&] { return second.accept(welcome); }), "does not hold");
}

TEST_F(Handshake, AnyChangedByteOfAJoinIsRefused) {
  const std::string join = Responder(challenger_.challenge(), joiner_, key_).join();
  for (std::size_t at = 0; at < join.size(); ++at) {
    std::string changed = join;
    changed[at] ^= 1;
    FrameType type = FrameType::refusal;
    error_of([&] { type = judge(changed, challenger_).type; });
    EXPECT_EQ(type, FrameType::refusal) << at;
  }
}

TEST_F(Handshake, SaysWhyARankIsRefused) {
  EXPECT_CONTAINS(refusal({"2.0.0", host_.job, 1, 4, "b"}, key_), "2.0.0 and rank 0 runs 1.2.3");
  EXPECT_CONTAINS(refusal({"1.2.3", "other\n", 1, 4, "b"}, key_), "the job \"other?\"");
  EXPECT_CONTAINS(refusal({"1.2.3", host_.job, 5, 8, "b"}, key_), "is 8, but rank 0's is 4");
  EXPECT_CONTAINS(refusal({"1.2.3", host_.job, 4, 4, "b"}, key_), "has no rank 4");
  EXPECT_CONTAINS(refusal({"1.2.3", host_.job, 2, 4, "b"}, key_), "already joined (pid 9)");
  const std::string stranger = refusal({"0", "other", 1, 4, "b"}, key_from_token("guess"));
  EXPECT_CONTAINS(stranger, "token differs");
  EXPECT_EQ(stranger.find(host_.job), std::string::npos);
}

TEST_F(Handshake, AnswersAClaimThatNamesNoParent) {
  FieldWriter claim;
  claim.text("nonce").text("0.0.1").text(host_.job).number(1).number(4).text("pid 8 on b");
  const auto verdict = judge(FieldWriter().text(claim.bytes()).text("proof").bytes(), challenger_);
  EXPECT_EQ(verdict.type, FrameType::refusal);
  EXPECT_EQ(verdict.joiner.who, "pid 8 on b");
}

TEST(KeyPairs, GiveAKeyToTwoRanksAlone) {
  const std::array<KeyPair, 3> pairs;
  const Key shared = pairs[0].shared_with(pairs[1].public_key());
  EXPECT_EQ(shared, pairs[1].shared_with(pairs[0].public_key()));
  EXPECT_NE(shared, pairs[2].shared_with(pairs[0].public_key()));
}

TEST(Addresses, AreHostAndPort) {
  EXPECT_EQ(parse_address("node-a:29400").host, "node-a");
  EXPECT_EQ(parse_address("node-a:65535").port, 65535);
  EXPECT_EQ(resolve(parse_address("[::1]:80")).front().text(), "[::1]:80");
  EXPECT_EQ(resolve(parse_address("127.0.0.1:80")).front().wildcard().text(), "0.0.0.0:80");
  for (const char* bad : {"node", "node:", ":80", "node:0", "node:65536", "node:-1", "node:8x",
                          "::1:80", "[]:80", "[::1]"}) {
    EXPECT_CONTAINS(error_of([&] { parse_address(bad); }), "must be host:port") << bad;
  }
}

const std::vector<Interface> kMachine = {
    {.name = "lo", .address = "127.0.0.1", .loopback = true},
    {.name = "docker0", .address = "172.17.0.1", .bridge = true},
    {.name = "ib0", .address = "10.9.0.5"},
    {.name = "eth0", .address = "fd00::5", .default_route = true},
    {.name = "eth0", .address = "10.0.0.5", .default_route = true}};

TEST(Interfaces, TheRoutedOneIsChosen) {
  EXPECT_EQ(choose_interface(kMachine, {}).address, "10.0.0.5");
  EXPECT_EQ(choose_interface(kMachine, {.source = "10.9.0.5"}).name, "ib0");
  EXPECT_EQ(choose_interface(kMachine, {.source = "127.0.0.1"}).name, "eth0");
  EXPECT_EQ(choose_interface(kMachine, {.one_machine = true}).name, "lo");
  EXPECT_EQ(choose_interface(std::span(kMachine).first(3), {}).name, "ib0");
  EXPECT_CONTAINS(error_of([] { choose_interface(std::span(kMachine).first(1), {}); }),
                  "the candidates are: lo (127.0.0.1)");
}

TEST(Interfaces, ABadOverrideListsTheCandidates) {
  EXPECT_EQ(choose_interface(kMachine, {"docker0", false, "10.0.0.5"}).name, "docker0");
  const std::string error = error_of([] { choose_interface(kMachine, {"eth9"}); });
  EXPECT_CONTAINS(error, "SHARDWIRE_INTERFACE is \"eth9\"");
  EXPECT_CONTAINS(error, "docker0 (172.17.0.1), ib0 (10.9.0.5), eth0");
}

}  // namespace
}  // namespace sw::net
