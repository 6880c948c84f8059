#include <numbers>
#include <unordered_map>

#include "core/pattern.h"
#include "io/lines.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/search/language_model.h"
#include "tensorkeep/search/scores.h"

namespace tensorkeep {
namespace {

/// What KenLM gives an unknown word when the file has no "<unk>".
constexpr float kUnlistedUnknown = -100 * std::numbers::ln10_v<float>;

/// Each n-gram is a State, found in one hash table by its context and its last word.
class ArpaModel final : public LanguageModel {
 public:
  ArpaModel(FileSystem& fs, const std::string& path) {
    for (const char* word : {"<unk>", "<s>", "</s>"}) id_of(word);
    for_each_line(fs, path, [&](std::string_view line) {
      ++line_;
      parse(trim(line));
    });
    with_context(path, [&] {
      if (promised_.empty()) damaged("it is not an ARPA file: it has no \\data\\ section");
      if (found_ != promised_)
        damaged("it holds other numbers of n-grams than its header says\n  hint: is it cut short?");
    });
    Gram& unknown = grams_[add(kNoContext, kUnknown)];
    if (!unknown.is_listed) unknown = {kNoContext, kUnknown, kUnlistedUnknown, 0, kNoContext, true};
    // A context comes before the n-grams that have it.
    for (State state = 1; state < grams_.size(); ++state) grams_[state].shorter = shorter_than(state);
    ids_ = {};
    for (int word = 0; word < std::ssize(words_); ++word) unigrams_.push_back(find(kNoContext, word));
    for (const Gram& gram : std::span(grams_).subspan(1)) grams_[gram.context].successors |= bit_of(gram.word);
  }

  const std::vector<std::string>& words() const override { return words_; }

  Scored score(State state, int word) const override {
    float backoff = 0;
    State next = kNoContext;
    for (;; backoff += grams_[state].backoff, state = grams_[state].shorter) {
      if (state != kNoContext && (grams_[state].successors & bit_of(word)) == 0) continue;
      const State found = state == kNoContext ? unigrams_[word] : find(state, word);
      if (next == kNoContext) next = found;
      if (grams_[found].is_listed) return {backoff + grams_[found].log_probability, next};
      if (state == kNoContext) return {backoff + grams_[unigrams_[kUnknown]].log_probability, next};
    }
  }

 private:
  struct Gram {
    State context = kNoContext;
    int word = -1;
    float log_probability = 0;
    float backoff = 0;
    /// The longest n-gram that this one ends with.
    State shorter = kNoContext;
    /// False for a context that pruning has left out.
    bool is_listed = false;
    /// bit_of() each word that follows it. Most words that a search asks about do not, and so need no look-up.
    std::uint64_t successors = 0;
  };

  static std::uint64_t bit_of(int word) { return std::uint64_t{1} << (word % 64); }

  void parse(std::string_view line) {
    static const Pattern kCount(R"((?i)ngram\s+(\d+)\s*=\s*(\d+)$)");
    static const Pattern kSection(R"((?i)\\(\d+)-grams:$)");
    if (line.starts_with('\\')) {
      const auto section = kSection.match(line);
      order_ = section ? parse_int((*section)[1]).value_or(0) : 0;
    } else if (const auto count = order_ == 0 ? kCount.match(line) : std::nullopt) {
      if (const auto promised = parse_int((*count)[2]).value_or(0); promised > 0)
        promised_[parse_int((*count)[1]).value_or(0)] = promised;
    } else if (order_ > 0 && !line.empty()) {
      add_gram(words_of(line));
    }
  }

  void add_gram(const std::vector<std::string_view>& fields) {
    const auto number = [&](std::size_t i) {
      const auto value = i < fields.size() ? parse_double(fields[i]) : 0;
      if (!value || std::isnan(*value) || fields.size() - 1 - order_ > 1)
        damaged("line {} is not a {}-gram with its score", line_, order_);
      return static_cast<float>(std::max(*value, -1e4) * std::numbers::ln10);
    };
    const float log_probability = number(0);
    State state = kNoContext;
    for (std::size_t i = 1; i <= order_; ++i) state = add(state, id_of(fields[i] == "<UNK>" ? "<unk>" : fields[i]));
    grams_[state] = {grams_[state].context, grams_[state].word, log_probability, number(order_ + 1), kNoContext, true};
    ++found_[order_];
  }

  int id_of(std::string_view word) {
    const auto [known, is_new] = ids_.try_emplace(std::string(word), words_.size());
    if (is_new) words_.emplace_back(word);
    return known->second;
  }

  std::size_t slot_of(State context, int word) const {
    std::size_t slot = ((std::uint64_t{context} << 32 | static_cast<std::uint32_t>(word)) * 0x9e3779b97f4a7c15 >> 32) &
                       (table_.size() - 1);
    while (table_[slot] != kNoContext && (grams_[table_[slot]].context != context || grams_[table_[slot]].word != word))
      slot = (slot + 1) & (table_.size() - 1);
    return slot;
  }

  State find(State context, int word) const { return table_[slot_of(context, word)]; }

  State add(State context, int word) {
    if (2 * grams_.size() > table_.size()) {
      if (grams_.size() > INT32_MAX / 2) fail("it has more n-grams than the limit of {}", INT32_MAX / 2);
      table_.assign(2 * table_.size(), kNoContext);
      for (State state = 1; state < grams_.size(); ++state)
        table_[slot_of(grams_[state].context, grams_[state].word)] = state;
    }
    State& entry = table_[slot_of(context, word)];
    if (entry == kNoContext) {
      entry = grams_.size();
      grams_.push_back({context, word});
    }
    return entry;
  }

  State shorter_than(State state) const {
    std::vector<int> words;
    for (; state != kNoContext; state = grams_[state].context) words.push_back(grams_[state].word);
    for (std::size_t length = words.size() - 1; length > 0; --length) {
      State found = find(kNoContext, words[length - 1]);
      for (std::size_t i = length - 1; i > 0 && found != kNoContext; --i) found = find(found, words[i - 1]);
      if (found != kNoContext) return found;
    }
    return kNoContext;
  }

  std::vector<std::string> words_;
  std::vector<Gram> grams_{1};
  std::vector<State> table_ = std::vector<State>(1024);
  /// By word.
  std::vector<State> unigrams_;
  // For reading only.
  std::unordered_map<std::string, int> ids_;
  std::unordered_map<std::size_t, std::int64_t> promised_;
  std::unordered_map<std::size_t, std::int64_t> found_;
  std::size_t order_ = 0;
  std::size_t line_ = 0;
};

}  // namespace

std::vector<float> LanguageModel::score_sentence(std::string_view sentence) const {
  std::vector<float> scores;
  State state = start();
  for (const std::string_view word : words_of(sentence)) {
    const auto found = std::ranges::find(words(), word);
    const Scored scored = score(state, found == words().end() ? kUnknown : static_cast<int>(found - words().begin()));
    scores.push_back(scored.log_probability);
    state = scored.next;
  }
  scores.push_back(score(state, kSentenceEnd).log_probability);
  return scores;
}

std::shared_ptr<const LanguageModel> read_arpa(FileSystem& fs, const std::string& path) {
  return std::make_shared<ArpaModel>(fs, path);
}

}  // namespace tensorkeep
