#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensorkeep/core/observer.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Text to ids and back. Python implements it over Hugging Face's tokenizers and SentencePiece.
class Tokenizer {
 public:
  Tokenizer() = default;
  Tokenizer(const Tokenizer&) = default;
  Tokenizer& operator=(const Tokenizer&) = default;
  virtual ~Tokenizer() = default;

  /// With `framed`, adds the tokens that the model expects around a whole input, if the tokenizer knows any.
  virtual std::vector<int> encode(std::string_view sentence, bool framed) const = 0;
  virtual std::string decode(std::span<const int> ids) const = 0;
};

struct Token {
  /// As the file spells it.
  std::string name;
  /// What it adds to a word. Empty for a space, the blank and other special tokens.
  std::string letters;
  bool starts_word = false;
  bool ends_word = false;
  /// A word by itself, but written without spaces, as a Chinese character is.
  bool is_tight = false;
};

class Vocabulary final : public Tokenizer {
 public:
  Vocabulary() = default;
  /// `extra_class_is_last`: where scores have one more column than there are names, it is the last.
  explicit Vocabulary(std::vector<std::string> names, bool extra_class_is_last = false);

  /// From `token id` lines, a label a line, a JSON list or map, a SentencePiece .model or .vocab file, or
  /// tensor2tensor's subwords. "deepspeech" stands for its 29 characters.
  static Vocabulary read(FileSystem& fs, const std::string& path);

  std::size_t size() const { return tokens_.size(); }
  const Token& operator[](std::size_t id) const { return tokens_[id]; }
  /// The id of the first of these names that it has.
  std::optional<int> find(std::initializer_list<std::string_view> names) const;
  std::vector<std::string> names() const;
  std::optional<int> blank() const { return blank_; }

  /// One for scores of this width, with its blank settled. A negative `blank` counts from the end.
  /// Throws MismatchError if the sizes differ, or if nothing says where the blank is.
  Vocabulary fitted_to(std::size_t width, std::optional<int> blank, const Observer& observer) const;

  /// Takes the longest token that fits, in the vocabulary's own letter case. Throws Error for text that needs an
  /// unknown token, if it has none.
  std::vector<int> encode(std::string_view sentence, bool framed) const override;
  std::string decode(std::span<const int> ids) const override;

  /// For each word, its first token and the one after its last.
  std::vector<std::pair<std::size_t, std::size_t>> word_spans(std::span<const int> ids) const;

 private:
  void find_conventions();

  std::vector<Token> tokens_;
  /// Set if it has rules of its own for text.
  std::shared_ptr<const Tokenizer> subwords_;
  std::unordered_map<std::string, int> by_name_;
  /// By their letters, with a space where they start or end a word.
  std::unordered_map<std::string, int> by_spelling_;
  std::size_t longest_ = 0;
  std::optional<int> blank_;
  bool extra_class_is_last_ = false;
  // How text is to be spelled, from find_conventions().
  std::string (*to_own_case_)(std::string_view) = nullptr;
  bool marks_starts_ = false;
  bool marks_ends_ = false;
  bool whole_words_ = false;
};

}  // namespace tensorkeep
