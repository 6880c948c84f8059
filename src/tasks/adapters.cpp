#include "tasks/adapters.h"

#include "containers/json.h"
#include "conventions/adapters.h"
#include "conventions/file_names.h"
#include "conventions/peft_settings.h"
#include "core/limits.h"
#include "io/paths.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

Value configuration_of(const Save& save, const Part& part, std::string_view name, FileSystem& fs) {
  const SaveFile* file = save.find_file(join_path(part.subfolder, name));
  if (!file) return {};
  const std::string path = save.path_of(file->name);
  return with_context(path, [&] {
    Value config = parse_json(read_all(*open_side_file(fs, path, *file), limits::kHeaderBytes));
    if (!config.is(Value::Kind::kMap)) damaged("it is no JSON object");
    return config;
  });
}

Adapter adapter_of(const Save& save, const Part& part, const Checkpoint& checkpoint, std::optional<double> alpha,
                   FileSystem& fs) {
  // A whole model may lie beside an adapter.
  const std::string file = base_name(part.file);
  const bool is_whole_model = main_file_preference(file) && loader_reads_shards(file) &&
                              save.find_file(join_path(part.subfolder, "config.json")) && !names_adapter(checkpoint);
  return find_adapter(checkpoint, is_whole_model ? Value() : configuration_of(save, part, kAdapterConfigFile, fs),
                      alpha);
}

void require_use_for_alpha(std::optional<double> alpha, bool was_taken) {
  if (alpha && !was_taken) fail("--lora-alpha is for a LoRA that does not record its own, and no input is one");
}

}  // namespace tensorkeep
