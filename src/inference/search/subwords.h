#pragma once

#include <optional>
#include <unordered_set>

#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {

/// tensor2tensor's SubwordTextEncoder. It cuts text into runs of letters and digits and runs of all else, and each run,
/// escaped and ended with "_", into the longest subwords. Any text comes back as it was.
class Subwords final : public Tokenizer {
 public:
  /// The subwords, if these are the lines of such a file: each in quotes, and first "<pad>" and "<EOS>".
  static std::optional<std::vector<std::string>> listed_in(const std::vector<std::string>& lines);

  explicit Subwords(std::vector<std::string> names);

  std::vector<int> encode(std::string_view sentence, bool framed) const override;
  /// Leaves out the padding and the end.
  std::string decode(std::span<const int> ids) const override;

 private:
  std::string escaped(std::string_view run) const;

  std::vector<std::string> names_;
  std::unordered_map<std::string, int> ids_;
  std::unordered_set<std::string> alphabet_;
  std::size_t longest_ = 0;
};

}  // namespace tensorkeep
