#pragma once

#include <memory>
#include <string>

#include "tensorkeep/core/bytes.h"

struct SHA256state_st;

namespace tensorkeep {

class Sha256 {
 public:
  Sha256();
  void update(ByteView bytes);
  /// The digest in hexadecimal. Call once.
  std::string finish();

 private:
  std::shared_ptr<SHA256state_st> state_;
};

}  // namespace tensorkeep
