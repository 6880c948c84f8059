#include "tensorkeep/search/word_scorer.h"

#include <unordered_set>

#include "inference/search/unicode.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/search/scores.h"

namespace tensorkeep {
namespace {

// "<unk>" has the probability of all unknown words together. These share it out, so that a run of words without its
// spaces is not cheaper than the words.
constexpr float kUnknownWord = -12;
constexpr float kUnknownLetter = -2;

/// The letters that a vocabulary's tokens hold.
class Alphabet {
 public:
  explicit Alphabet(const Vocabulary& vocabulary) {
    for (std::size_t id = 0; id < vocabulary.size(); ++id) {
      if (vocabulary[id].letters.starts_with('<')) continue;
      for (const std::string_view letter : characters_of(vocabulary[id].letters)) letters_.insert(letter);
    }
  }

  bool can_spell(std::string_view word) const {
    const auto letters = characters_of(word);
    return std::ranges::all_of(letters, [&](std::string_view letter) {
      return letters_.contains(letter) && (letters.size() == 1 || !is_unspaced(letter));
    });
  }

  std::string in_own_case(const std::string& word) const {
    if (can_spell(word)) return word;
    return can_spell(lower_case(word)) ? lower_case(word) : upper_case(word);
  }

 private:
  std::unordered_set<std::string_view> letters_;
};

}  // namespace

Lexicon read_lexicon(const std::vector<std::string>& lines, const Vocabulary& vocabulary) {
  Lexicon lexicon;
  for (const std::string& line : lines) {
    const auto fields = words_of(line);
    if (fields.empty() || fields[0] == "#") continue;
    std::string letters;
    for (const std::string_view label : std::span(fields).subspan(1)) {
      const auto id = vocabulary.find({label});
      letters += id ? vocabulary[*id].letters : label == "|" ? "" : label;
    }
    lexicon.emplace_back(fields[0], fields.size() > 1 ? letters : std::string(fields[0]));
  }
  if (lexicon.empty()) fail("it holds no words");
  return lexicon;
}

WordScorer::WordScorer(Vocabulary vocabulary, std::shared_ptr<const LanguageModel> model, const Lexicon& lexicon,
                       WordWeights weights, const Observer& observer)
    : vocabulary_(std::move(vocabulary)),
      model_(std::move(model)),
      weights_(std::move(weights)),
      has_lexicon_(!lexicon.empty()) {
  if (!model_) weights_.lm_weight = 0;
  std::unordered_map<std::string, int> ids;
  for (int id = LanguageModel::kFirstWord; model_ && id < std::ssize(model_->words()); ++id) {
    const std::string& word = model_->words()[id];
    if (!has_lexicon_) spellings_.push_back({word, word, id});
    if (has_lexicon_) ids[word] = id;
    if (has_lexicon_) ids.emplace(lower_case(word), id);
  }
  std::vector<std::string> unknown;
  for (const auto& [word, letters] : lexicon) {
    const auto found = ids.contains(word) ? ids.find(word) : ids.find(lower_case(word));
    spellings_.push_back({letters, word, found == ids.end() ? LanguageModel::kUnknown : found->second});
    if (model_ && found == ids.end()) unknown.push_back(word);
  }
  if (2 * unknown.size() > lexicon.size())
    observer.note(text("the language model lacks {} of the lexicon's {} words: {}", unknown.size(), lexicon.size(),
                       some_of(unknown)));
  for (std::size_t id = 0; id < vocabulary_.size(); ++id)
    letters_end_words_ = letters_end_words_ || (vocabulary_[id].ends_word && !vocabulary_[id].letters.empty());
  fit_spellings(has_lexicon_ ? "lexicon" : "language model", observer);
  add_hotwords();
  build_trie();
  favour_hotwords();
}

void WordScorer::fit_spellings(const char* whose, const Observer& observer) {
  const Alphabet alphabet(vocabulary_);
  std::vector<std::string> unfit;
  std::vector<std::string> recased;
  for (Spelling& spelling : spellings_) {
    if (alphabet.can_spell(spelling.letters)) continue;
    spelling.letters = alphabet.in_own_case(spelling.letters);
    (alphabet.can_spell(spelling.letters) ? recased : unfit).push_back(spelling.word);
  }
  const auto report = [&](const std::vector<std::string>& words, const char* fault) {
    return text("low coverage: {} of the {}'s {} words {}, such as {}", words.size(), whose, spellings_.size(), fault,
                some_of(words));
  };
  if (2 * unfit.size() > spellings_.size()) throw MismatchError(report(unfit, "cannot be spelled from the labels"));
  if (10 * unfit.size() > spellings_.size()) observer.note(report(unfit, "cannot be spelled from the labels"));
  if (10 * recased.size() > spellings_.size())
    observer.note(report(recased, "are in another letter case than the labels") +
                  "; they are matched in the labels' case");
}

void WordScorer::add_hotwords() {
  const Alphabet alphabet(vocabulary_);
  std::unordered_set<std::string> hot;
  for (const std::string& phrase : weights_.hotwords) {
    for (const std::string_view word : words_of(phrase)) {
      const std::string letters = alphabet.in_own_case(std::string(word));
      if (!alphabet.can_spell(letters))
        fail("the hotword {} cannot be spelled from the labels, as one word", quote(word));
      hot.insert(letters);
    }
  }
  std::unordered_set<std::string> unlisted = hot;
  for (Spelling& spelling : spellings_) {
    spelling.is_hot = hot.contains(spelling.letters);
    unlisted.erase(spelling.letters);
  }
  for (const std::string& word : unlisted) spellings_.push_back({word, word, LanguageModel::kUnknown, true});
}

void WordScorer::favour_hotwords() {
  for (const Spelling& spelling : spellings_) {
    if (!spelling.is_hot) continue;
    const auto letters = characters_of(spelling.letters);
    std::size_t node = kRoot;
    for (std::size_t i = 0; i < letters.size(); ++i) {
      for (const char byte : letters[i]) node = edges_.find(byte, trie_[node].first_child);
      const float share = static_cast<float>(i + 1) / static_cast<float>(letters.size());
      trie_[node].favour = std::max(trie_[node].favour, share * weights_.hotword_weight);
    }
  }
}

void WordScorer::build_trie() {
  std::ranges::stable_sort(spellings_, {}, &Spelling::letters);
  const auto unigram = [&](int id) {
    return model_ ? weights_.lm_weight * model_->score(LanguageModel::kNoContext, id).log_probability : 0;
  };
  const float unknown =
      has_lexicon_ ? kImpossible : unigram(LanguageModel::kUnknown) + weights_.lm_weight * kUnknownWord;
  struct Range {
    std::size_t first, end, depth;
  };
  // Breadth first, so that a node's children lie side by side.
  std::vector<Range> ranges{{0, spellings_.size(), 0}, {}};
  edges_ = "??";
  for (std::size_t id = 0; id < ranges.size(); ++id) {
    auto [at, end, depth] = ranges[id];
    TrieNode node{.first_child = static_cast<std::int32_t>(ranges.size()),
                  .first_word = static_cast<std::int32_t>(at),
                  .outlook = unknown};
    for (; at < end && spellings_[at].letters.size() == depth; ++at, ++node.words)
      node.outlook = std::max(node.outlook, unigram(spellings_[at].id));
    for (; at < end; ++node.children) {
      const std::size_t first = at;
      edges_ += spellings_[first].letters[depth];
      while (at < end && spellings_[at].letters[depth] == edges_.back()) ++at;
      ranges.push_back({first, at, depth + 1});
    }
    trie_.push_back(node);
  }
  for (auto node = trie_.rbegin(); node != trie_.rend(); ++node) {
    for (std::int32_t i = 0; i < node->children; ++i)
      node->outlook = std::max(node->outlook, trie_[node->first_child + i].outlook);
  }
  trie_[kRoot].outlook = 0;
}

float WordScorer::greatest_gain(const State& state) const {
  // A word that ends has had its favour already, and the token may be all of the next.
  return gain_without_hotwords(state) + (has_hotwords() ? weights_.hotword_weight : 0);
}

float WordScorer::gain_without_hotwords(const State& state) const {
  const TrieNode& node = trie_[state.letters];
  if (letters_end_words_) return 2 * std::max(weights_.word_bonus, 0.0F) - node.outlook;
  // All that a token can then end is the word as it stands.
  if (state.letters == kRoot || (node.words == 0 && has_lexicon_)) return 0;
  return std::max(weights_.word_bonus - node.outlook + (node.words == 0 ? weights_.lm_weight * kUnknownWord : 0), 0.0F);
}

bool WordScorer::advance(State& state, int token, std::vector<std::string>* words) const {
  const Token& spelled = vocabulary_[token];
  if (spelled.starts_word && !end_word(state, words)) return false;
  for (const char letter : spelled.letters) {
    const TrieNode& node = trie_[state.letters];
    const auto first = edges_.begin() + node.first_child;
    const auto child = std::find(first, first + node.children, letter);
    if (child == first + node.children && has_lexicon_) return false;
    state.letters = child == first + node.children ? kNoWord : static_cast<std::int32_t>(child - edges_.begin());
    if (state.letters == kNoWord) state.finished += weights_.lm_weight * kUnknownLetter;
  }
  return !spelled.ends_word || end_word(state, words);
}

bool WordScorer::end_word(State& state, std::vector<std::string>* words) const {
  if (state.letters == kRoot) return true;
  const TrieNode& node = trie_[state.letters];
  if (node.words == 0 && has_lexicon_) return false;
  const auto scored = [&](int id) { return model_ ? model_->score(state.context, id) : LanguageModel::Scored{0, 0}; };
  LanguageModel::Scored best =
      node.words == 0 ? scored(LanguageModel::kUnknown) : LanguageModel::Scored{kImpossible, 0};
  best.log_probability += node.words == 0 ? kUnknownWord : 0;
  const Spelling* chosen = nullptr;
  for (const Spelling& spelling : std::span(spellings_).subspan(node.first_word, node.words)) {
    if (const auto one = scored(spelling.id); one.log_probability > best.log_probability)
      std::tie(best, chosen) = std::pair(one, &spelling);
  }
  if (words && chosen) words->push_back(chosen->word);
  const float favour = chosen && chosen->is_hot ? weights_.hotword_weight : 0;
  state = {best.next, kRoot, state.finished + favour + weights_.lm_weight * best.log_probability + weights_.word_bonus};
  return true;
}

bool WordScorer::finish(State& state, std::vector<std::string>* words) const {
  if (!end_word(state, words)) return false;
  if (model_)
    state.finished += weights_.lm_weight * model_->score(state.context, LanguageModel::kSentenceEnd).log_probability;
  return true;
}

}  // namespace tensorkeep
