#include "tensorkeep/search/vocabulary.h"

#include <utility>

#include "core/pattern.h"
#include "inference/search/unicode.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kPieceMark = "▁";

bool is_special(std::string_view name) {
  static const Pattern kSpecial(R"((<[^<>\s]+>|\[(PAD|CLS|SEP|MASK|BOS|EOS)\])?$)");
  return (name.empty() || name[0] == '<' || name[0] == '[') && kSpecial.match(name) && lower(name) != "<unk>";
}

/// SentencePiece spells a character that it lacks by its bytes: "<0xC3>", "<0xA9>".
std::optional<std::string> byte_named(const std::string& name) {
  static const Pattern kByte("<0x[0-9A-F]{2}>$");
  if (!name.starts_with("<0x") || !kByte.match(name)) return std::nullopt;
  return std::string(1, static_cast<char>(std::stoi(name.substr(3, 2), nullptr, 16)));
}

/// "#0" and the like follow the labels in icefall's and Kaldi's tables. They are for graphs, and no model gives them.
bool is_disambiguator(const Token& token) { return token.name.starts_with('#') && parse_int(token.name.substr(1)); }

}  // namespace

Vocabulary::Vocabulary(std::vector<std::string> names, bool extra_class_is_last)
    : extra_class_is_last_(extra_class_is_last) {
  tokens_.reserve(names.size());
  by_name_.reserve(names.size());
  by_spelling_.reserve(names.size());
  for (std::string& name : names) {
    by_name_.emplace(name, tokens_.size());
    tokens_.push_back({std::move(name)});
  }
  blank_ = find({"<blank>", "<blk>", "<BLANK>", "<ctc_blank>", "<b>", "", "<pad>", "[PAD]"});
  const auto share = [&](const auto& holds) {
    return static_cast<double>(std::ranges::count_if(tokens_, holds, &Token::name)) / static_cast<double>(size());
  };
  const bool has_pieces = share([](const std::string& name) { return name.starts_with(kPieceMark); }) > 0;
  const bool has_endings = share([](const std::string& name) { return name.size() > 1 && name.ends_with('_'); }) > 0.2;
  const auto found = has_pieces ? std::nullopt : has_endings ? find({"_"}) : find({"<space>", "<SPACE>", " ", "|"});
  const int space = found.value_or(-1);
  const bool has_words =
      space < 0 && !has_pieces && !has_endings &&
      share([](const std::string& name) { return !is_special(name) && characters_of(name).size() > 1; }) > 0.3;
  for (std::size_t id = 0; id < size(); ++id) {
    Token& token = tokens_[id];
    token.starts_word = token.name.starts_with(kPieceMark);
    token.ends_word = has_words || std::cmp_equal(id, space) || (has_endings && token.name.ends_with('_'));
    token.letters = token.name.substr(token.starts_word ? kPieceMark.size() : 0);
    if (has_endings && token.ends_word && !token.letters.empty()) token.letters.pop_back();
    if (const auto byte = byte_named(token.name)) token.letters = *byte;
    if (is_special(token.letters) || std::cmp_equal(id, space)) token.letters.clear();
    const std::string spelling = (token.starts_word ? " " : "") + token.letters + (token.ends_word ? " " : "");
    if (!spelling.empty() && !(has_words && token.letters.empty())) by_spelling_.emplace(spelling, id);
    longest_ = std::max(longest_, spelling.size());
    token.is_tight = !token.starts_word && !token.ends_word && is_unspaced(token.letters);
    if (token.is_tight) token.starts_word = token.ends_word = true;
  }
  find_conventions();
}

void Vocabulary::find_conventions() {
  for (const auto convert : {upper_case, lower_case}) {
    if (std::ranges::all_of(tokens_, [&](const Token& token) {
          return token.letters.starts_with('<') || convert(token.letters) == token.letters;
        }))
      to_own_case_ = convert;
  }
  const auto is_marked = [&](bool Token::* mark) {
    return std::ranges::any_of(
        tokens_, [&](const Token& token) { return token.*mark && !token.letters.empty() && !token.is_tight; });
  };
  marks_starts_ = is_marked(&Token::starts_word);
  marks_ends_ = is_marked(&Token::ends_word);
  whole_words_ = marks_ends_ && !by_spelling_.contains(" ") && std::ranges::all_of(tokens_, &Token::ends_word);
}

std::optional<int> Vocabulary::find(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if (const auto found = by_name_.find(std::string(name)); found != by_name_.end()) return found->second;
  }
  return std::nullopt;
}

std::vector<std::string> Vocabulary::names() const {
  std::vector<std::string> all;
  all.reserve(size());
  for (const Token& token : tokens_) all.push_back(token.name);
  return all;
}

Vocabulary Vocabulary::fitted_to(std::size_t width, std::optional<int> blank, const Observer& observer) const {
  if (width < size() && std::ranges::all_of(std::span(tokens_).subspan(width), is_disambiguator)) {
    std::vector<std::string> used = names();
    used.resize(width);
    return Vocabulary(std::move(used)).fitted_to(width, blank, observer);
  }
  const bool lacks_blank = width == size() + 1;
  if (width != size() && !lacks_blank)
    fail<MismatchError>("there are {}, but the scores are {} wide", count_of(size(), "label"), width);
  if (!blank && lacks_blank && extra_class_is_last_) {
    observer.note(text("the scores have one column more than the {}: the last, {}, is the blank",
                       count_of(size(), "label"), size()));
    blank = -1;
  }
  if (!blank && !lacks_blank) blank = blank_;
  if (!blank)
    fail<MismatchError>(
        "there are {} and the scores are {} wide, but nothing says which column is the blank\n  hint: give --blank 0 "
        "if it is the first, or --blank {} if the last",
        count_of(size(), "label"), width, width - 1);
  const int column = *blank < 0 ? *blank + static_cast<int>(width) : *blank;
  if (column < 0 || std::cmp_greater_equal(column, width))
    fail<MismatchError>("the scores are {} wide, so the blank cannot be column {}", width, *blank);
  std::vector<std::string> all = names();
  if (lacks_blank) all.insert(all.begin() + column, "");
  all[column] = "<blank>";
  Vocabulary fitted(std::move(all));
  fitted.blank_ = column;
  if (!lacks_blank || std::cmp_equal(column, size())) fitted.subwords_ = subwords_;
  return fitted;
}

std::vector<int> Vocabulary::encode(std::string_view sentence, bool framed) const {
  if (subwords_) return subwords_->encode(sentence, framed);
  const std::string cased = to_own_case_ ? to_own_case_(sentence) : std::string(sentence);
  const auto unknown = find({"<unk>", "<UNK>", "[UNK]"});
  std::vector<int> ids;
  const auto words = words_of(cased);
  for (const std::string_view& word : words) {
    const bool is_last = &word == &words.back();
    const std::string spelled =
        text("{}{}{}", marks_starts_ ? " " : "", word, marks_ends_ || (!marks_starts_ && !is_last) ? " " : "");
    for (std::string_view rest = spelled; !rest.empty();) {
      std::size_t length = whole_words_ ? rest.size() : std::min(rest.size(), longest_);
      while (length > 0 && !by_spelling_.contains(std::string(rest.substr(0, length))))
        length = whole_words_ ? 0 : length - 1;
      const std::string_view taken = length > 0     ? rest.substr(0, length)
                                     : whole_words_ ? rest
                                                    : characters_of(rest.substr(0, 4))[0];
      if (length == 0 && taken != " " && !unknown)
        fail("the vocabulary cannot spell {}, in {}", quote(trim(taken)), quote(word));
      if (length > 0 || taken != " ") ids.push_back(length > 0 ? by_spelling_.at(std::string(taken)) : *unknown);
      rest.remove_prefix(taken.size());
    }
  }
  return ids;
}

std::string Vocabulary::decode(std::span<const int> ids) const {
  if (subwords_) return subwords_->decode(ids);
  std::string sentence;
  bool space_due = false;
  for (const int id : ids) {
    if (id < 0 || std::cmp_greater_equal(id, size())) fail<MismatchError>("there is no token {} among {}", id, size());
    const Token& token = tokens_[id];
    space_due = space_due || (token.starts_word && !token.is_tight);
    if (!token.letters.empty())
      sentence += (std::exchange(space_due, false) && !sentence.empty() ? " " : "") + token.letters;
    space_due = space_due || (token.ends_word && !token.is_tight);
  }
  // Tokens for bytes may stop in the middle of a character.
  return only_utf8(sentence);
}

std::vector<std::pair<std::size_t, std::size_t>> Vocabulary::word_spans(std::span<const int> ids) const {
  std::vector<std::pair<std::size_t, std::size_t>> spans;
  bool in_word = false;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const Token& token = tokens_[ids[i]];
    in_word = in_word && !token.starts_word;
    if (!token.letters.empty() && !std::exchange(in_word, true)) spans.emplace_back(i, i);
    if (!token.letters.empty()) spans.back().second = i + 1;
    in_word = in_word && !token.ends_word;
  }
  return spans;
}

}  // namespace tensorkeep
