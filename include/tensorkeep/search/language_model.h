#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// An n-gram model. Methods may be called from several threads at once. Python implements it over KenLM's binaries.
class LanguageModel {
 public:
  /// Stands for the words that have gone before.
  using State = std::uint32_t;
  static constexpr State kNoContext = 0;

  struct Scored {
    /// A natural logarithm.
    float log_probability;
    State next;
  };

  LanguageModel() = default;
  LanguageModel(const LanguageModel&) = delete;
  LanguageModel& operator=(const LanguageModel&) = delete;
  virtual ~LanguageModel() = default;

  /// By id, starting with "<unk>", "<s>" and "</s>".
  virtual const std::vector<std::string>& words() const = 0;
  virtual Scored score(State state, int word) const = 0;

  static constexpr int kUnknown = 0;
  static constexpr int kSentenceStart = 1;
  static constexpr int kSentenceEnd = 2;
  static constexpr int kFirstWord = 3;

  State start() const { return score(kNoContext, kSentenceStart).next; }
  /// The log-probability of each word of a sentence, and then of its end.
  std::vector<float> score_sentence(std::string_view sentence) const;
};

/// Reads an ARPA file, gzipped or not. Throws DamagedError if it is malformed or cut short.
std::shared_ptr<const LanguageModel> read_arpa(FileSystem& fs, const std::string& path);

}  // namespace tensorkeep
