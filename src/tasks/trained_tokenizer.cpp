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

void update_configuration(const std::string& name, const Save& source, const TokenIds& ids, Checkpoint& model,
                          FileSystem& fs) {
  const auto changed = model.side_files.find(name);
  const Value old = changed == model.side_files.end() ? reader_of(source, fs)(name) : parse_json(changed->second);
  if (!old.is(Value::Kind::kMap)) return;
  const Value updated = with_token_ids(old, ids, name == kGenerationFile);
  if (updated != old) model.side_files[name] = to_json(updated, {.indent = 2, .python_floats = true}) + "\n";
}

}  // namespace

std::optional<Save> tokenizer_in(Save save) {
  std::erase_if(save.files,
                [](const SaveFile& file) { return !describes_tokens(file.name) && file.name != kGenerationFile; });
  if (std::ranges::none_of(save.files, holds_vocabulary, &SaveFile::name)) return std::nullopt;
  return save;
}

std::vector<Save> with_trained_tokenizer(Save base, const Save& tokenizer, Checkpoint& model, const Context& context) {
  FileSystem& fs = *context.fs;
  if (const auto differing = differing_side_files(tokenizer, base, fs); !differing.empty())
    context.note(text("took {} from {}, which differs there", some_of(differing), tokenizer.path));
  const ReadJson read_trained = reader_of(tokenizer, fs);
  const TokenIds ids = ids_of_changed_special_tokens(read_trained, reader_of(base, fs));
  if (!ids.empty()) {
    update_configuration("config.json", base, ids, model, fs);
    update_configuration(kGenerationFile, tokenizer.find_file(kGenerationFile) ? tokenizer : base, ids, model, fs);
  }
  // A template in a file of its own goes before one among the settings.
  const bool has_template = !read_trained("tokenizer_config.json")["chat_template"].is_null();
  std::erase_if(base.files, [&](const SaveFile& file) {
    return is_tokenizer_file(file.name) || tokenizer.find_file(file.name) ||
           (has_template && file.name == "chat_template.jinja");
  });
  return {base, tokenizer};
}

}  // namespace tensorkeep
