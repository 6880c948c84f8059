#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/search/language_model.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {

/// A word and its letters.
using Lexicon = std::vector<std::pair<std::string, std::string>>;

/// From lines of a word, or of a word and the labels that spell it.
Lexicon read_lexicon(const std::vector<std::string>& lines, const Vocabulary& vocabulary);

struct WordWeights {
  float lm_weight = 0.5;
  float word_bonus = 1;
  /// Words to favour, each by `hotword_weight`, even where the language model or the lexicon lacks them. As in
  /// pyctcdecode, an unfinished word gets the share of that which its letters have in the shortest that starts so.
  std::vector<std::string> hotwords;
  float hotword_weight = 10;
};

/// Scores the words that tokens spell, by a language model, and holds them to a lexicon. Either may be absent.
/// An unfinished word is given the score of the likeliest one that starts so.
class WordScorer {
 public:
  /// Notes it if many of the words cannot be spelled from the vocabulary, and throws MismatchError if most cannot.
  WordScorer(Vocabulary vocabulary, std::shared_ptr<const LanguageModel> model, const Lexicon& lexicon,
             WordWeights weights, const Observer& observer);

  struct State {
    LanguageModel::State context = 0;
    /// The letters of the unfinished word, as a node of the trie.
    std::int32_t letters = 0;
    float finished = 0;
  };

  State start() const { return {model_ ? model_->start() : 0}; }
  /// False if the lexicon bars it. `words` gets the lexicon's spelling of each word that ends.
  bool advance(State& state, int token, std::vector<std::string>* words = nullptr) const;
  bool finish(State& state, std::vector<std::string>* words = nullptr) const;

  float score(const State& state) const {
    return state.finished + trie_[state.letters].outlook + trie_[state.letters].favour;
  }
  /// No token raises score() by more.
  float greatest_gain(const State& state) const;
  /// Whether a token may raise score() without ending a word.
  bool has_hotwords() const { return !weights_.hotwords.empty(); }
  bool has_lexicon() const { return has_lexicon_; }

 private:
  struct Spelling {
    std::string letters;
    std::string word;
    int id;
    bool is_hot = false;
  };
  struct TrieNode {
    std::int32_t first_child = 0;
    std::int32_t children = 0;
    /// The spellings that end here.
    std::int32_t first_word = 0;
    std::int32_t words = 0;
    float outlook = 0;
    /// For being the start of a hotword.
    float favour = 0;
  };
  static constexpr std::int32_t kRoot = 0;
  static constexpr std::int32_t kNoWord = 1;

  void fit_spellings(const char* whose, const Observer& observer);
  void add_hotwords();
  void build_trie();
  void favour_hotwords();
  float gain_without_hotwords(const State& state) const;
  bool end_word(State& state, std::vector<std::string>* words) const;

  Vocabulary vocabulary_;
  std::shared_ptr<const LanguageModel> model_;
  WordWeights weights_;
  bool has_lexicon_;
  /// Whether some token both adds letters to a word and ends it.
  bool letters_end_words_ = false;
  std::vector<Spelling> spellings_;
  std::vector<TrieNode> trie_;
  /// The byte that leads to each node.
  std::string edges_;
};

}  // namespace tensorkeep
