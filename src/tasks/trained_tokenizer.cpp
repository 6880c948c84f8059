#include "tasks/trained_tokenizer.h"

#include <algorithm>
#include <map>
#include <string>

#include "containers/json.h"
#include "conventions/configurations.h"
#include "conventions/tokenizers.h"
#include "tasks/model_folder.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

ReadJson reader_of(const Save& save, FileSystem& fs) {
  return [&save, &fs](const std::string& name) {
    if (!save.find_file(name)) return Value();
    return with_context(save.path_of(name), [&] { return parse_json(fs.read(save.path_of(name))); });
  };
}

void update_configuration(const std::string& name, const Save& source, TokenIds ids, Checkpoint& model,
                          FileSystem& fs) {
  const auto changed = model.side_files.find(name);
  const Value old = changed == model.side_files.end() ? reader_of(source, fs)(name) : parse_json(changed->second);
  if (!old.is(Value::Kind::kMap)) return;
  const bool is_of_generation = name == kGenerationFile;
  if (!is_of_generation && keeps_padding_id(old, model)) ids.erase("pad_token_id");
  const Value updated = with_token_ids(old, ids, is_of_generation);
  if (updated != old) model.side_files[name] = to_json(updated, {.indent = 2, .python_floats = true}) + "\n";
}

/// Transformers makes such a file for a model that it did not load with one.
bool has_only_default_generation(const ReadJson& read) { return read(kGenerationFile)["_from_model_config"].truthy(); }

/// The tokenizer's own. Null if it has none.
Value chat_template_of(const Save& save, FileSystem& fs) {
  const std::string name = "chat_template.jinja";
  if (save.find_file(name)) return fs.read(save.path_of(name));
  return reader_of(save, fs)(kTokenizerSettingsFile)["chat_template"];
}

/// Takes from `base` what a loader would prefer to the trained tokenizer's files, or mix with them.
void remove_replaced_files(Save& base, const Save& tokenizer, FileSystem& fs) {
  const ReadJson read_trained = reader_of(tokenizer, fs);
  const auto is_template = [](const SaveFile& file) { return file.name.starts_with("chat_template."); };
  // A processor may have another template than its tokenizer, which stands unless the training has set a new one.
  const Value trained_template = chat_template_of(tokenizer, fs);
  if (tokenizer.find_file("chat_template.json") ||
      (!trained_template.is_null() && trained_template != chat_template_of(base, fs)))
    std::erase_if(base.files, is_template);
  std::erase_if(base.files,
                [&](const SaveFile& file) { return file.name != "tokenizer.json" && tokenizer.find_file(file.name); });
  if (std::ranges::none_of(tokenizer.files, holds_vocabulary, &SaveFile::name)) return;
  // Converters read SentencePiece's "tokenizer.model", which Transformers no longer saves.
  const bool keeps_other_forms =
      std::ranges::any_of(base.files, is_other_form_of_vocabulary, &SaveFile::name) &&
      base.find_file("tokenizer.json") &&
      ids_of_tokens(read_trained("tokenizer.json")) == ids_of_tokens(reader_of(base, fs)("tokenizer.json"));
  std::erase_if(base.files, [&](const SaveFile& file) {
    return is_tokenizer_file(file.name) && !(keeps_other_forms && is_other_form_of_vocabulary(file.name));
  });
}

}  // namespace

std::optional<Save> tokenizer_in(Save save) {
  std::erase_if(save.files,
                [](const SaveFile& file) { return !describes_tokens(file.name) && file.name != kGenerationFile; });
  if (std::ranges::none_of(save.files, holds_vocabulary, &SaveFile::name)) return std::nullopt;
  return save;
}

std::optional<Save> whole_tokenizer_in(const Save& save) {
  return save.find_file(kTokenizerSettingsFile) ? tokenizer_in(save) : std::nullopt;
}

std::optional<Save> generation_settings_in(Save save) {
  std::erase_if(save.files, [](const SaveFile& file) { return file.name != kGenerationFile; });
  if (save.files.empty()) return std::nullopt;
  return save;
}

std::vector<Save> with_trained_tokenizer(Save base, Save tokenizer, Checkpoint& model, const Context& context) {
  FileSystem& fs = *context.fs;
  const ReadJson read_trained = reader_of(tokenizer, fs);
  if (base.find_file(kGenerationFile) && has_only_default_generation(read_trained) &&
      !has_only_default_generation(reader_of(base, fs)))
    std::erase_if(tokenizer.files, [](const SaveFile& file) { return file.name == kGenerationFile; });
  if (const auto differing = differing_side_files(tokenizer, base, fs); !differing.empty())
    context.note(text("took {} from {}, which differs there", some_of(differing), tokenizer.path));
  const TokenIds ids = ids_of_changed_special_tokens(read_trained, reader_of(base, fs));
  if (!ids.empty()) {
    update_configuration("config.json", base, ids, model, fs);
    update_configuration(kGenerationFile, tokenizer.find_file(kGenerationFile) ? tokenizer : base, ids, model, fs);
  }
  remove_replaced_files(base, tokenizer, fs);
  return {base, tokenizer};
}

}  // namespace tensorkeep
