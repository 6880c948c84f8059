#include "tensorkeep/inference/speech/error_rates.h"

#include <numeric>
#include <utility>

#include "inference/search/unicode.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Units = std::vector<std::string>;

std::size_t edit_distance(const Units& a, const Units& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const std::string& unit : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < b.size(); ++j)
      diagonal = std::exchange(row[j + 1], std::min({row[j] + 1, row[j + 1] + 1, diagonal + (unit == b[j] ? 0 : 1)}));
  }
  return row.back();
}

/// The words, and the characters.
std::pair<Units, Units> units_of(std::string_view sentence) {
  const std::string plain = as_compared(sentence);
  Units words;
  Units characters;
  bool after_space = false;
  for (const std::string_view character : characters_of(plain)) {
    if (character != " ") {
      const bool is_tight = characters.empty() || is_unspaced(character) || is_unspaced(characters.back());
      if (after_space && !is_tight) characters.emplace_back(" ");
      if (after_space || is_tight) words.emplace_back();
      words.back() += characters.emplace_back(character);
    }
    after_space = character == " ";
  }
  return {words, characters};
}

}  // namespace

std::string as_compared(std::string_view sentence) {
  const std::string lowered =
      replace_all(replace_all(replace_all(lower_case(sentence), "’", "'"), "\u00a0", " "), "\u3000", " ");
  const auto characters = characters_of(lowered);
  const auto is_letter = [&](std::size_t i) {
    return i < characters.size() && !trim(characters[i]).empty() && !is_punctuation(characters[i]);
  };
  std::string result;
  bool space_due = false;
  for (std::size_t i = 0; i < characters.size(); ++i) {
    const bool stays = is_letter(i) || (characters[i] == "'" && is_letter(i - 1) && is_letter(i + 1));
    if (stays) result.append(space_due && !result.empty() ? " " : "").append(characters[i]);
    space_due = !stays;
  }
  return result;
}

std::string as_words(std::string_view sentence) { return join(units_of(sentence).first, " "); }

void count_errors(const Value& utterance, const std::string& reference) {
  const auto [words, characters] = units_of(reference);
  const auto [heard_words, heard_characters] = units_of(utterance["text"].str());
  utterance.set("reference", reference);
  utterance.set("reference_words", words.size());
  utterance.set("word_errors", edit_distance(words, heard_words));
  utterance.set("reference_characters", characters.size());
  utterance.set("character_errors", edit_distance(characters, heard_characters));
}

Value with_totals(const Value& utterances, const Shard& shard, double compute_seconds) {
  const auto& all = utterances.items();
  const auto sum = [&](const auto& of) { return std::transform_reduce(all.begin(), all.end(), 0.0, std::plus(), of); };
  const auto field = [](const char* name) {
    return [name](const Value& one) { return one[name].is_null() ? 0 : one[name].number(); };
  };
  const auto count = [&](const char* name) {
    return std::ranges::count_if(all, [&](const Value& one) { return one[name].truthy(); });
  };
  Value result = Value::map();
  for (const auto& [rate, errors, length] :
       {std::tuple("wer", "word_errors", "reference_words"), {"cer", "character_errors", "reference_characters"}}) {
    if (count("reference") == 0) break;
    // An empty reference counts as one unit long, so that what is heard in silence is still an error.
    const auto ratio = [wrong = field(errors), total = field(length)](const Value& one) {
      return wrong(one) / std::max(total(one), 1.0);
    };
    result.add(rate, sum(field(errors)) / std::max(sum(field(length)), 1.0));
    result.add(text("mean_{}", rate), sum(ratio) / static_cast<double>(count("reference")));
  }
  const double audio_seconds = sum(field("seconds"));
  result.add("rtf", audio_seconds > 0 ? Value(compute_seconds / audio_seconds) : Value());
  result.add("clips", all.size());
  result.add("unreadable", count("error"));
  result.add("compute_seconds", compute_seconds);
  result.add("shard", Value::list({shard.index, shard.count}));
  result.add("utterances", utterances);
  return result;
}

Value merge_scores(const std::vector<Value>& parts) {
  std::vector<Value> utterances;
  std::vector<bool> seen(parts.size());
  double compute_seconds = 0;
  for (const Value& part : parts) {
    const auto shard = part.at("shard").integers();
    if (shard.size() != 2 || shard[1] != std::ssize(parts))
      fail<MismatchError>("the test set was split {} ways, but there are {}\n  hint: transcribe each with --shard",
                          part["shard"].item(1).integer(), count_of(parts.size(), "part"));
    if (!fits(shard[0], 1, seen.size()) || seen[shard[0]]) fail<MismatchError>("shard {} is there twice", shard[0]);
    seen[shard[0]] = true;
    compute_seconds += part.at("compute_seconds").number();
    std::ranges::copy(part.at("utterances").items(), std::back_inserter(utterances));
  }
  std::ranges::sort(utterances, {}, [](const Value& one) { return one.at("row").integer(); });
  for (std::size_t row = 0; row < utterances.size(); ++row) {
    if (utterances[row]["row"] != Value(row))
      fail<MismatchError>("the parts are not of one test set: row {} is missing", row);
  }
  return with_totals(Value::list(std::move(utterances)), {}, compute_seconds);
}

}  // namespace tensorkeep
