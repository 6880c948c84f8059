#include "inference/search/pretrained_labels.h"

#include <set>

#include "inference/search/unicode.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A tokenizer.json has them in its model: by name, or for a unigram model in order. MMS has some for each language.
Value own_labels(const Value& file, const Value& settings) {
  if (const Value& language = file[settings["target_lang"].str_or("")]; language.is(Value::Kind::kMap)) return language;
  const Value& listed = file["model"]["vocab"];
  if (listed.is_null()) return file;
  if (!listed.is_sequence()) return listed;
  Value labels = Value::map();
  for (const Value& scored : listed.items()) labels.add(scored.item(0).str(), labels.entries().size());
  return labels;
}

std::string respelled(const std::string& name, const Value& settings) {
  const bool is_special = name.size() > 2 && (name.starts_with('<') || name.starts_with('['));
  const std::string space = settings["word_delimiter_token"].str_or("|");
  // Phonemes are parted by spaces, and words by nothing more.
  if (settings["tokenizer_class"] == Value("Wav2Vec2PhonemeCTCTokenizer"))
    return name == space ? "<word>" : is_special ? name : "▁" + name;
  if (name == space && space != "|") return "<space>";
  return settings["do_lower_case"].truthy() && !is_special ? lower_case(name) : name;
}

}  // namespace

Value pretrained_labels(const Value& file, const Value& added, const Value& settings) {
  Value labels = Value::map();
  std::set<std::int64_t> ids;
  const auto add = [&](const std::string& name, const Value& id, bool may_be_known) {
    if (id.is(Value::Kind::kInt) && !ids.insert(id.integer()).second && may_be_known) return;
    labels.add(respelled(name, settings), id);
  };
  const Value own = own_labels(file, settings);
  for (const auto& [name, id] : own.entries()) add(name.str(), id, false);
  for (const auto& [name, id] : added.entries()) add(name.str(), id, true);
  for (const Value& token : file["added_tokens"].items()) add(token.at("content").str(), token.at("id"), true);
  for (const auto& [id, token] : settings["added_tokens_decoder"].entries())
    add(token.at("content").str(), parse_int(id.str()).value_or(-1), true);
  return labels;
}

}  // namespace tensorkeep
