#include "io/sha256.h"

// The EVP interface would link all of libcrypto, and read its configuration at start-up.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include "tensorkeep/core/text.h"

namespace tensorkeep {

Sha256::Sha256() : state_(std::make_shared<SHA256_CTX>()) { SHA256_Init(state_.get()); }

void Sha256::update(ByteView bytes) { SHA256_Update(state_.get(), bytes.data(), bytes.size()); }

std::string Sha256::finish() {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256_Final(reinterpret_cast<unsigned char*>(digest.data()), state_.get());
  return hex(digest);
}

}  // namespace tensorkeep
