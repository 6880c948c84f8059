#include "tasks/model_folder.h"

#include "containers/json.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The configuration says which dtype to load in, so it must follow a cast.
std::string with_dtype(const std::string& json, const Checkpoint& checkpoint) {
  const auto first =
      std::ranges::find_if(checkpoint.tensors, [](const Tensor& tensor) { return is_float(tensor.dtype); });
  const auto differs = [&](const Tensor& tensor) { return is_float(tensor.dtype) && tensor.dtype != first->dtype; };
  const Value config = parse_json(json);
  bool changed = false;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config[key].is_null() || first == checkpoint.tensors.end() || std::ranges::any_of(checkpoint.tensors, differs))
      continue;
    changed = changed || config[key] != Value(name_of(first->dtype));
    config.set(key, name_of(first->dtype));
  }
  return changed ? to_json(config, {.indent = 2, .python_floats = true}) + "\n" : json;
}

}  // namespace

std::optional<std::string> model_folder(const Checkpoint& checkpoint, FileSystem& fs) {
  static const Pattern kWeights(R"((model|adapter_model|pytorch_model|diffusion_pytorch_model|flax_model|tf_model)\.)");
  const std::string folder = folder_of(checkpoint.path);
  const bool configured =
      kWeights.match(base_name(checkpoint.path)) &&
      (fs.exists(join_path(folder, "config.json")) || fs.exists(join_path(folder, "adapter_config.json")));
  return configured ? std::optional(folder) : std::nullopt;
}

std::vector<std::string> add_companions(const Checkpoint& checkpoint, const std::string& from, const std::string& to,
                                        OutputPlan& plan, FileSystem& fs) {
  static const Pattern kCompanion(
      R"((\w*config|tokenizer|special_tokens_map|added_tokens|vocab|normalizer|chat_template)\.json$|(vocab|merges)\.txt$|[\w.]+\.(model|jinja|spm|tiktoken)$)");
  std::vector<std::string> copied;
  if (fs.exists(to) && fs.stat(to).value_or(FileInfo()).identity == fs.stat(from).value_or(FileInfo()).identity)
    return copied;
  OutputPlan whole{.bytes = plan.bytes, .supersedes = plan.supersedes};
  for (const std::string& name : fs.list(from)) {
    const std::string path = join_path(from, name);
    if (!kCompanion.match(name) || !fs.is_file(path)) continue;
    std::string content = read_all(*fs.open(path));
    if (name == "config.json") content = with_context(path, [&] { return with_dtype(content, checkpoint); });
    const std::string copy = join_path(to, name);
    if (fs.is_file(copy) && read_all(*fs.open(copy)) == content) continue;
    whole.add(copy, Layout(std::move(content)));
    copied.push_back(name);
  }
  whole.files.insert(whole.files.end(), plan.files.begin(), plan.files.end());
  plan = std::move(whole);
  return copied;
}

void name_framework(Checkpoint& checkpoint) {
  const auto ours = [](const auto& entry) { return entry.first.starts_with("tensorkeep."); };
  if (!checkpoint.metadata.empty() && std::ranges::all_of(checkpoint.metadata, ours))
    checkpoint.metadata["format"] = "pt";
}

}  // namespace tensorkeep
