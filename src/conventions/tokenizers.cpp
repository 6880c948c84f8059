#include "conventions/tokenizers.h"

#include <optional>

#include "conventions/configurations.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Empty if it has none.
std::string special_token(const ReadJson& read, const std::string& role) {
  for (const char* name : {kTokenizerSettingsFile, "special_tokens_map.json"}) {
    const Value token = read(name)[role];
    if (!token.is_null()) return token.str_or(token["content"].str_or(""));
  }
  return "";
}

std::optional<std::int64_t> id_of_token(const ReadJson& read, const std::string& token) {
  const Value settings = read(kTokenizerSettingsFile);
  for (const auto& [id, added] : settings["added_tokens_decoder"].entries()) {
    if (added["content"] == Value(token)) return parse_int(id.str());
  }
  Value id = ids_of_tokens(read("tokenizer.json"))[token];
  for (const char* name : {"added_tokens.json", "vocab.json"}) {
    if (id.is_null()) id = read(name)[token];
  }
  return id.is(Value::Kind::kInt) ? std::optional(id.integer()) : std::nullopt;
}

/// `id` first.
Value with_one_more(const Value& ids, std::int64_t id) {
  Value all = Value::list({id});
  const Value old = ids.is_sequence() ? ids : Value::list({ids});
  for (const Value& one : old.items()) {
    if (one == Value(id)) return ids;
    if (!one.is_null()) all.push_back(one);
  }
  return all;
}

}  // namespace

std::map<std::string, Value> ids_of_tokens(const Value& tokenizer) {
  std::map<std::string, Value> ids;
  const Value& vocabulary = tokenizer["model"]["vocab"];
  if (vocabulary.is_sequence()) {
    // Unigram's pieces, each with its score.
    for (std::size_t id = 0; id < vocabulary.items().size(); ++id) ids[vocabulary.item(id).item(0).str()] = id;
  } else {
    for (const auto& [token, id] : vocabulary.entries()) ids[token.str()] = id;
  }
  for (const Value& added : tokenizer["added_tokens"].items()) ids[added["content"].str_or("")] = added["id"];
  return ids;
}

TokenIds ids_of_changed_special_tokens(const ReadJson& trained, const ReadJson& base) {
  TokenIds ids;
  for (const std::string role : {"bos_token", "eos_token", "pad_token"}) {
    const std::string token = special_token(trained, role);
    if (token.empty() || token == special_token(base, role)) continue;
    if (const auto id = id_of_token(trained, token)) ids[role + "_id"] = *id;
  }
  return ids;
}

Value with_token_ids(const Value& settings, const TokenIds& ids, bool is_of_generation) {
  const Value result = settings.shallow_copy();
  const bool has_text_tower = settings["text_config"].is(Value::Kind::kMap);
  if (has_text_tower) result.set("text_config", with_token_ids(settings["text_config"], ids, false));
  for (const auto& [key, id] : ids) {
    const Value& old = settings[key];
    if (has_text_tower && old.is_null()) continue;
    const bool keeps_old = key == "eos_token_id" && (is_of_generation || old.is_sequence());
    result.set(key, keeps_old ? with_one_more(old, id) : Value(id));
  }
  return result;
}

}  // namespace tensorkeep
