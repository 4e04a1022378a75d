#include "comm/calls/call.hpp"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "base/hash.hpp"

namespace sw {
namespace {

constexpr std::size_t kCountsShown = 16;
// Starts the digest of a call with no subject. Zero is a refusal's digest.
constexpr std::uint64_t kNoSubject = 1;

// The listed counts that a signature quotes, if there are any.
const std::vector<std::size_t>& starts_of(const Collective& collective) {
  return collective.send_starts.empty() ? collective.recv_starts : collective.send_starts;
}

// Fields that mean nothing to the kind are left at zero.
void summarize(const Collective& collective, Signature& signature) {
  const Pattern& pattern = collective.pattern();
  signature.kind = static_cast<std::uint8_t>(collective.kind);
  signature.uneven = !starts_of(collective).empty();
  signature.count = signature.uneven ? starts_of(collective).back() : collective.count;
  signature.type = static_cast<std::uint8_t>(collective.type);
  signature.op = pattern.has(Pattern::kReduces) ? static_cast<std::uint8_t>(collective.op) : 0;
  signature.root = pattern.rooted() ? collective.root : 0;
}

std::uint64_t hash_shape(const Collective& collective, std::uint64_t seed) {
  struct Shape {
    std::uint64_t count;
    std::int32_t root;
    std::uint8_t kind;
    std::uint8_t type;
    std::uint8_t op;
    std::uint8_t widen;
  };
  static_assert(std::has_unique_object_representations_v<Shape>);
  Signature summary;
  summarize(collective, summary);
  // Counts by pair differ from rank to rank, and are compared apart.
  const bool by_pair = collective.counts_by_pair();
  // The size of the scratch decides how the messages are cut.
  seed += collective.scratch.size();
  if (collective.teams) seed += collective.teams->digest();
  const std::uint64_t digest =
      hash_value(Shape{by_pair ? ~std::uint64_t{0} : summary.count, summary.root, summary.kind,
                       summary.type, summary.op, static_cast<std::uint8_t>(collective.widen)},
                 seed);
  const std::span starts(starts_of(collective));
  return starts.empty() || by_pair ? digest
                                   : hash_bytes(starts.data(), starts.size_bytes(), digest);
}

void set_detail(Signature& signature, std::string_view text) {
  const std::size_t size = std::min(text.size(), signature.detail.size());
  std::copy_n(text.data(), size, signature.detail.data());
  if (size < text.size()) std::fill_n(signature.detail.end() - 3, 3, '.');
  signature.detail_size = static_cast<std::uint32_t>(size);
}

std::string_view detail_of(const Signature& signature) {
  return {signature.detail.data(),
          std::min<std::size_t>(signature.detail_size, signature.detail.size())};
}

std::string describe_first(const Signature& signature) {
  const bool message = signature.kind == Signature::kSend || signature.kind == Signature::kRecv;
  if ((!message && signature.kind >= kPatterns.size()) ||
      signature.type > static_cast<int>(kLastDType) || signature.op > static_cast<int>(kLastOp)) {
    return "an unknown call";
  }
  std::string text = cat("(", signature.count, " x ", name_of(static_cast<DType>(signature.type)));
  if (message) return cat(signature.kind == Signature::kSend ? "send" : "recv", text, ")");
  const Pattern& pattern = kPatterns.at(signature.kind);
  if (pattern.traits == 0) return pattern.name;
  if (pattern.has(Pattern::kReduces))
    text += cat(", ", name_of(static_cast<ReduceOp>(signature.op)));
  if (pattern.rooted()) text += cat(", root ", signature.root);
  return cat(pattern.name, signature.uneven ? "_v" : "", text, ")");
}

// Describes what a signature's fields leave out: uneven counts, and a group's later members.
std::string describe_rest(std::span<const Collective> group, std::size_t room) {
  std::string text;
  const std::vector<std::size_t>& starts = starts_of(group.front());
  for (std::size_t i = 1; i < std::min(starts.size(), kCountsShown + 1); ++i) {
    text += i == 1 ? " with counts " : ", ";
    append_text(text, starts[i] - starts[i - 1]);
  }
  if (starts.size() > kCountsShown + 1) text += ", ...";
  for (std::size_t i = 1; i < group.size() && text.size() <= room; ++i) {
    Signature member;
    summarize(group[i], member);
    text += cat(", ", describe_first(member));
  }
  return text;
}

}  // namespace

void Signature::assign(const Signature& other) {
  std::memcpy(static_cast<void*>(this), &other, offsetof(Signature, detail));
  const std::string_view text = detail_of(other);
  if (!text.empty()) std::memcpy(detail.data(), text.data(), text.size());
}

Signature sign(std::span<const Collective> group, const Label& label) {
  Signature signature;
  signature.members = static_cast<std::uint32_t>(group.size());
  signature.digest = label.subject.empty() ? kNoSubject : hash_text(label.subject);
  for (const Collective& collective : group)
    signature.digest = hash_shape(collective, signature.digest);
  if (!group.empty()) summarize(group.front(), signature);
  if (!label.subject.empty()) {
    set_detail(signature, cat(" of \"", label.subject, "\""));
  } else if (group.size() > 1 || signature.uneven) {
    set_detail(signature, describe_rest(group, signature.detail.size()));
  }
  return signature;
}

Signature sign(const Message& message) {
  Signature signature;
  signature.members = 1;
  signature.kind = message.sends ? Signature::kSend : Signature::kRecv;
  signature.count = message.count;
  signature.type = static_cast<std::uint8_t>(message.type);
  signature.digest = hash_value(signature.count, kNoSubject + signature.type);
  return signature;
}

Signature sign_refusal(std::string_view reason) {
  Signature signature;
  signature.kind = Signature::kRefused;
  set_detail(signature, reason);
  return signature;
}

std::string name_of(const Signature& signature) {
  if (!signature.is_message()) return cat("call ", signature.number);
  return cat("message ", signature.number, " from rank ", signature.sender, " to rank ",
             signature.receiver);
}

std::string describe(const Signature& signature) {
  const std::string_view detail = detail_of(signature);
  if (signature.kind == Signature::kRefused) return cat("refused (", detail, ")");
  if (signature.members == 0) return cat("an empty group", detail);
  if (signature.members == 1) return cat(describe_first(signature), detail);
  return cat("a group of ", signature.members, ": ", describe_first(signature),
             detail.starts_with(" of") ? ", ..." : "", detail);
}

Error mismatch_error(int rank_a, const Signature& a, int rank_b, const Signature& b,
                     const char* advice) {
  const std::uint64_t number = std::min(a.number, b.number);
  const auto version = [number](int rank, const Signature& signature) {
    if (signature.number == number) return cat("rank ", rank, " ", describe(signature));
    return cat("rank ", rank, " refused it and went on to ", name_of(signature), ", ",
               describe(signature));
  };
  std::string first = version(rank_a, a);
  std::string second = version(rank_b, b);
  if (rank_a > rank_b) first.swap(second);
  std::string text =
      cat(name_of(a.number == number ? a : b), " differs between ranks: ", first, ", ", second);
  const std::array models{a.precedence.model, b.precedence.model};
  if (models[0] != 0 && models[1] != 0 && models[0] != models[1]) {
    return {SW_ERROR_MISMATCH,
            text +
                "; the two calls are for different models. If ranks may differ in "
                "their paths or passes, shard such models as one"};
  }
  if (a.number == b.number && describe(a) == describe(b)) {
    text += "; the difference is in a later part of the call";
  }
  // The rank that finds the difference may be the one whose call has no advice.
  if (advice == nullptr && a.precedence.or_higher(b.precedence).level != Precedence::Level::none) {
    advice = "ranks may make different passes, but no other collective call on one rank alone";
  }
  if (advice != nullptr) text += cat("; ", advice);
  return {SW_ERROR_MISMATCH, text};
}

}  // namespace sw
