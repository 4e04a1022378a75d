#include "comm/meeting/handshake.hpp"

#include <sodium.h>

#include <limits>

#include "base/error.hpp"

namespace sw::net {
namespace {

constexpr std::size_t kNonceBytes = 32;
constexpr std::size_t kMaxNameBytes = 256;
// These texts are part of the proofs, so every version must keep them.
constexpr std::string_view kJoinerRole = "guest";
constexpr std::string_view kLeaderRole = "host";

void start_sodium() {
  static const bool started = sodium_init() >= 0;
  if (!started) fail(SW_ERROR_SYSTEM, "libsodium could not start");
}

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string make_nonce() {
  start_sodium();
  std::string nonce(kNonceBytes, '\0');
  randombytes_buf(nonce.data(), nonce.size());
  return nonce;
}

// The role keeps one side's proof from being played back as the other's.
std::string prove(const Key& key, std::string_view role, std::string_view transcript) {
  const std::string message = FieldWriter().text(role).text(transcript).bytes();
  std::string proof(crypto_auth_hmacsha256_BYTES, '\0');
  crypto_auth_hmacsha256(reinterpret_cast<unsigned char*>(proof.data()), bytes_of(message),
                         message.size(), key.data());
  return proof;
}

bool proves(std::string_view proof, const Key& key, std::string_view role,
            std::string_view transcript) {
  const std::string wanted = prove(key, role, transcript);
  return proof.size() == wanted.size() &&
         sodium_memcmp(proof.data(), wanted.data(), wanted.size()) == 0;
}

std::string transcript_of(std::string_view challenge, std::string_view claim) {
  return FieldWriter().text(challenge).text(claim).bytes();
}

Introduction read_claim(std::string_view claim) {
  FieldReader fields(claim);
  Introduction joiner;
  fields.text();  // The joiner's nonce counts only as a part of the transcript.
  joiner.version = fields.text();
  joiner.job = fields.text();
  joiner.rank = fields.index(std::numeric_limits<int>::max());
  joiner.size = fields.index(std::numeric_limits<int>::max());
  joiner.who = printable(fields.text().substr(0, kMaxNameBytes));
  // An older version ends here, and must still hear why it is refused.
  if (!fields.at_end()) joiner.parent = fields.index(std::numeric_limits<int>::max());
  return joiner;
}

std::string difference(const Introduction& joiner, const Introduction& leader) {
  if (joiner.version != leader.version) {
    return cat("it runs Shardwire ", printable(joiner.version.substr(0, kMaxNameBytes)),
               " and rank 0 runs ", leader.version, "; install one version on every machine");
  }
  if (joiner.job != leader.job) {
    return cat("it belongs to the job \"", printable(joiner.job.substr(0, kMaxNameBytes)),
               "\" and the address serves another job, \"",
               printable(leader.job.substr(0, kMaxNameBytes)), "\"; give each job its own port");
  }
  if (joiner.size != leader.size) {
    return cat("its world size is ", joiner.size, ", but rank 0's is ", leader.size);
  }
  if (joiner.rank >= leader.size)
    return cat("a job of ", leader.size, " has no rank ", joiner.rank);
  return {};
}

}  // namespace

Key key_from_token(std::string_view token) {
  start_sodium();
  Key key{};
  crypto_hash_sha256(key.data(), bytes_of(token), token.size());
  return key;
}

KeyPair::KeyPair() {
  start_sodium();
  crypto_box_keypair(public_.data(), secret_.data());
}

Key KeyPair::shared_with(const Key& public_key) const {
  Key key{};
  if (crypto_box_beforenm(key.data(), public_key.data(), secret_.data()) != 0) {
    fail(SW_ERROR_CALLBACK, "the allgather callback did not deliver a rank's bytes");
  }
  return key;
}

Challenger::Challenger() : nonce_(make_nonce()) {}

Challenger::Verdict Challenger::judge(std::string_view join, const Introduction& leader,
                                      const std::function<Key(int)>& key_of,
                                      const std::function<std::string(int)>& holder_of) const {
  FieldReader fields(join);
  const std::string_view claim = fields.text();
  const std::string_view proof = fields.text();
  const Introduction joiner = read_claim(claim);
  const Key key = key_of(joiner.rank);
  const std::string transcript = transcript_of(nonce_, claim);

  // The proof comes first, so that a stranger learns nothing about the job.
  if (!proves(proof, key, kJoinerRole, transcript)) {
    return {FrameType::refusal,
            "its token differs from rank 0's; set the same SHARDWIRE_TOKEN on every rank", joiner};
  }
  if (std::string reason = difference(joiner, leader); !reason.empty()) {
    return {FrameType::refusal, std::move(reason), joiner};
  }
  if (const std::string holder = holder_of(joiner.rank); !holder.empty()) {
    return {FrameType::refusal,
            cat("rank ", joiner.rank, " has already joined (", holder,
                "); give each process its own rank"),
            joiner};
  }
  return {
      FrameType::welcome,
      FieldWriter().text(leader.who).text(prove(key, kLeaderRole, transcript + leader.who)).bytes(),
      joiner};
}

Responder::Responder(std::string_view challenge, const Introduction& self, const Key& key)
    : key_(key) {
  FieldWriter claim;
  claim.text(make_nonce()).text(self.version).text(self.job);
  claim.number(self.rank).number(self.size).text(self.who).number(self.parent);
  transcript_ = transcript_of(challenge, claim.bytes());
  join_ = FieldWriter().text(claim.bytes()).text(prove(key, kJoinerRole, transcript_)).bytes();
}

std::string Responder::accept(std::string_view welcome) const {
  FieldReader fields(welcome);
  const std::string who(fields.text());
  if (!proves(fields.text(), key_, kLeaderRole, transcript_ + who)) {
    fail(SW_ERROR_PEER, "the listener does not hold this job's token");
  }
  return printable(who);
}

}  // namespace sw::net
