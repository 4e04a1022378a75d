// The TCP wire from inside, with all its ends in this process.
#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "comm/meeting/star_bootstrap.hpp"
#include "comm/transports/tcp/incoming.hpp"
#include "support/process.hpp"
#include "support/property.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

using net::Phase;

std::string letters(std::size_t bytes, unsigned seed) {
  std::minstd_rand random(seed + 1);
  std::string text(bytes, '\0');
  for (char& letter : text) letter = static_cast<char>('a' + random() % 26);
  return text;
}

RC_GTEST_PROP(TcpIncoming, DeliversWhateverThePiecesAndWheneverTheReceivesCome, ()) {
  std::array<int, 2> ends{};
  RC_ASSERT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const net::Socket sender(ends[0]);
  tcp::Incoming incoming;
  incoming.open(net::Socket(ends[1]));

  struct Sent {
    Phase phase;
    std::string data;
    std::string received{};
    std::uint64_t number = 0;
  };
  std::vector<Sent> messages;
  std::string stream;
  std::string answers;
  for (int left = pick(1, 8); left > 0; --left) {
    const std::size_t bytes =
        pick(0, 2) == 0 ? net::kPacedBytes - 2 + pick(0, 4) : pick<std::size_t>(1, 100);
    const auto phase = pick<std::uint8_t>(0, 2);
    const Sent& sent = messages.emplace_back(Sent{Phase{phase}, letters(bytes, left)});
    const tcp::MessageHeader header{bytes, phase};
    stream.append(reinterpret_cast<const char*>(&header), sizeof header).append(sent.data);
    if (bytes >= net::kPacedBytes) answers += static_cast<char>(phase);
  }
  // Receives keep their order only within a phase.
  std::ranges::stable_sort(messages, {}, &Sent::phase);
  std::ranges::sort(answers);

  std::vector<std::byte> staging(pick<std::size_t>(9, 300));
  std::minstd_rand random(pick(1U, 1000U));
  const auto readable = [&] {
    pollfd interest{ends[1], POLLIN, 0};
    return poll(&interest, 1, 0) == 1;
  };
  for (std::size_t asked = 0; asked < messages.size() || !stream.empty();) {
    if (asked < messages.size() && random() % 3 == 0) {
      Sent& sent = messages[asked++];
      sent.received.assign(sent.data.size() + random() % 3, '.');
      sent.number = incoming.receive(sent.phase, sent.received.data(), sent.received.size());
      continue;
    }
    const std::size_t piece = std::min(stream.size(), random() % (random() % 2 == 0 ? 12 : 20000));
    RC_ASSERT(write(sender.get(), stream.data(), piece) == static_cast<ssize_t>(piece));
    stream.erase(0, piece);
    while (readable()) incoming.serve(staging);
  }

  for (Sent& sent : messages) {
    RC_ASSERT(incoming.done(sent.phase, sent.number));
    sent.data.resize(sent.received.size(), '.');
    RC_ASSERT(sent.received == sent.data);
  }
  std::string answered(16, '\0');
  answered.resize(std::max<ssize_t>(read(sender.get(), answered.data(), answered.size()), 0));
  std::ranges::sort(answered);
  RC_ASSERT(answered == answers);
}

class TcpWires : public testing::Test {
 protected:
  // Ranks 0 and 1 hold the job's key, and rank 2 another.
  TcpWires() {
    for (int rank = 0; rank < 3; ++rank) {
      const net::Key key = net::key_from_token(rank < 2 ? "right" : "wrong");
      wires_.push_back(net::make_tcp_wire({.self = net::introduce(rank, 3, {}),
                                           .interface = {"lo", "127.0.0.1"},
                                           .limits = {},
                                           .key_of = [key](int) { return key; }}));
      addresses_.push_back(wires_.back()->address());
    }
    for (const auto& wire : wires_) wire->start(addresses_);
  }

  net::Transfer send(int from, int to, const std::string& data, Phase phase = Phase::message) {
    net::Transfer transfer{to, phase, false};
    wires_[from]->send(transfer, data.data(), data.size());
    return transfer;
  }

  net::Transfer receive(int from, int to, std::string& data, Phase phase = Phase::message) {
    net::Transfer transfer{from, phase, true};
    wires_[to]->receive(transfer, data.data(), data.size());
    return transfer;
  }

  bool comes_true(const std::function<bool()>& condition) {
    return eventually([&] {
      for (const auto& wire : wires_) {
        while (wire->progress()) {
        }
      }
      return condition();
    });
  }

  bool ends(int rank, const net::Transfer& transfer) {
    return comes_true([&] { return wires_[rank]->retire(transfer); });
  }

  std::string fault(int rank, const net::Transfer& transfer) {
    EXPECT_TRUE(comes_true([&] { return !wires_[rank]->fault_of(transfer).empty(); }));
    return wires_[rank]->fault_of(transfer);
  }

  std::vector<std::unique_ptr<net::Wire>> wires_;
  std::vector<std::string> addresses_;
};

TEST_F(TcpWires, ALargeSendWaitsForItsReceiveAndHoldsUpNoOtherPhase) {
  const std::string large = letters(9'000'001, 1);
  const std::string small = "small";
  const net::Transfer paced = send(0, 1, large, Phase::chunk);
  send(0, 1, small);
  std::string got(small.size(), '.');
  ASSERT_TRUE(ends(1, receive(0, 1, got)));
  EXPECT_EQ(got, small);
  EXPECT_FALSE(wires_[0]->retire(paced));

  got.resize(large.size());
  ASSERT_TRUE(ends(1, receive(0, 1, got, Phase::chunk)));
  EXPECT_TRUE(got == large);
  EXPECT_TRUE(ends(0, paced));
}

TEST_F(TcpWires, AMessageThatIsTooLongIsAFaultAndWritesNothing) {
  const std::string sent = "too long";
  std::string got = "..";
  const net::Transfer awaited = receive(0, 1, got);
  send(0, 1, sent);
  EXPECT_CONTAINS(fault(1, awaited), "a message of 8 bytes came where 2 were expected");
  EXPECT_EQ(got, "..");
}

TEST_F(TcpWires, OnlyAHolderOfTheKeyIsHeard) {
  const std::string sent = "hello";
  std::string got = ".....";
  const net::Transfer unheard = receive(2, 0, got);
  EXPECT_CONTAINS(fault(2, send(2, 0, sent)), "did not admit this rank");

  // Nor is a message that skips the handshake.
  net::Link stranger = net::Link::to(net::resolve(net::parse_address(addresses_[0]))[0]);
  ASSERT_TRUE(comes_true([&] { return stranger.receive().has_value(); }));
  const tcp::MessageHeader header{sent.size(), static_cast<std::uint8_t>(Phase::message)};
  const std::string bytes = std::string(reinterpret_cast<const char*>(&header), 8) + sent;
  ::send(stranger.interest().fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  EXPECT_TRUE(comes_true([&] { return !stranger.receive() && !stranger.open(); }));
  EXPECT_FALSE(wires_[0]->retire(unheard));
  EXPECT_EQ(got, ".....");

  send(1, 0, sent);
  ASSERT_TRUE(ends(0, receive(1, 0, got)));
  EXPECT_EQ(got, sent);
}

TEST_F(TcpWires, ARankThatSilentConnectionsCrowdOutConnectsAgain) {
  const std::string sent = "hello";
  send(1, 0, sent);
  // Rank 1 makes no progress meanwhile, so its connection is the oldest that has not answered.
  std::vector<net::Link> silent(140);
  for (net::Link& link : silent) {
    link = net::Link::to(net::resolve(net::parse_address(addresses_[0]))[0]);
  }
  ASSERT_TRUE(eventually([&] {
    wires_[0]->progress();
    return !silent[0].receive() && !silent[0].open();
  }));
  std::string got = ".....";
  ASSERT_TRUE(ends(0, receive(1, 0, got)));
  EXPECT_EQ(got, sent);
}

}  // namespace
}  // namespace sw::test
