// Everything that reads a stranger's bytes. For a longer run: build/tests/bin/frame_fuzzer FOLDER
#include <cstdlib>
#include <vector>

#include "comm/meeting/handshake.hpp"

namespace sw::net {
namespace {

void insist(bool holds) {
  if (!holds) std::abort();
}

// Each frame's encoding, then "!" if the stream was refused.
std::vector<std::string> parse(std::string_view stream, std::size_t piece) {
  std::vector<std::string> frames;
  FrameParser parser;
  try {
    for (std::size_t at = 0; at < stream.size(); at += piece) {
      parser.feed(stream.substr(at, piece));
      while (const std::optional<Frame> frame = parser.next()) {
        insist(frame->payload.size() <= kMaxStrangerBytes);
        frames.push_back(encode(frame->type, frame->payload));
        insist(stream.find(frames.back()) != std::string_view::npos);
      }
    }
  } catch (const Error&) {
    frames.emplace_back("!");
  }
  return frames;
}

template <class Work>
void ignoring_refusal(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    insist(error.status() == SW_ERROR_PEER);
  }
}

void try_payload(std::string_view payload) {
  static const Introduction host{"1", "job", 0, 4, "host"};
  static const Key key = key_from_token("token");
  static const Challenger challenger;
  static const Responder responder("challenge", {"1", "job", 1, 4, "joiner"}, key);
  const auto judge = [&](std::string_view join) {
    const auto verdict = challenger.judge(
        join, host, [](int) { return key; }, [](int) { return std::string(); });
    insist(verdict.type == FrameType::refusal);
  };
  ignoring_refusal([&] { judge(payload); });
  // As the claim of a join that is otherwise in order, which takes the fuzzer deeper.
  ignoring_refusal([&] { judge(FieldWriter().text(payload).text(std::string(32, 'p')).bytes()); });
  ignoring_refusal([&] {
    static_cast<void>(responder.accept(payload));
    std::abort();
  });
  ignoring_refusal([&] { insist(read_error(payload).status() != SW_OK); });
  ignoring_refusal([&] { insist(read_failure(payload).status() != SW_OK); });
}

}  // namespace
}  // namespace sw::net

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace sw::net;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const std::string framed = encode(FrameType::join, "first") + "SWR" + std::string(bytes);
  for (const std::string_view stream : {bytes, std::string_view(framed)}) {
    insist(parse(stream, stream.size()) == parse(stream, size % 7 + 1));
  }
  try_payload(bytes);
  return 0;
}
