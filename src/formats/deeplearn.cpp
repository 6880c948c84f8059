#include "formats/deeplearn.h"

#include <cctype>
#include <map>
#include <unordered_set>

#include "containers/json.h"
#include "conventions/roles.h"
#include "core/numbers.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLongestFileName = 200;

std::optional<Checkpoint> read_deeplearn(const Input& input) {
  const Value& manifest = input.json();
  if (!manifest.is(Value::Kind::kMap) || manifest.entries().empty() ||
      manifest.entries()[0].second["filename"].is_null()) {
    return std::nullopt;
  }
  check_tensor_count(manifest.entries().size());
  Checkpoint checkpoint{.description = "deeplearn.js dump"};
  std::unordered_map<std::string, std::string> owners;
  for (const auto& [name, entry] : manifest.entries()) {
    const std::string& file = entry.at("filename").str();
    if (const auto [owner, first] = owners.emplace(file, name.str()); !first) {
      damaged("{} and {} share the file {}: the dumper wrote one over the other", quote(owner->second),
              quote(name.str()), quote(file));
    }
    // Closed again at once: there may be more files than descriptors.
    const std::uint64_t size = input.open_part(file, checkpoint)->size();
    const auto open = [fs = input.fs.shared_from_this(), path = checkpoint.files.back()] {
      return read_all(*fs->open(path));
    };
    checkpoint.tensors.push_back(
        {.name = name.str(), .shape = entry.at("shape").integers(), .source = decoded_source(size, open)});
  }
  assign_roles(checkpoint);
  return checkpoint;
}

/// The original dumper's spelling, made unique even where letter case does not count.
std::string file_name_for(std::string_view name, char separator, std::unordered_set<std::string>& taken) {
  std::string stem;
  for (const char c : name.substr(0, kLongestFileName)) {
    if (c == separator || c == '/') stem += '_';
    if (c == '_' || std::isalnum(static_cast<unsigned char>(c))) stem += c;
  }
  std::string unique = stem;
  for (int n = 1; unique.empty() || !taken.insert(lower(unique)).second; ++n) unique = text("{}_{}", stem, n);
  return unique;
}

OutputPlan write_deeplearn(const Checkpoint& checkpoint, const Target& target) {
  std::map<std::string_view, const Tensor*> sorted;
  for (const Tensor& tensor : checkpoint.tensors) sorted.emplace(tensor.name, &tensor);
  if (sorted.erase("global_step") > 0) target.observer.note("left out \"global_step\", as deeplearn.js's dumper does");
  const char separator = checkpoint.format == "torch" || checkpoint.format == "safetensors" ? '.' : '/';
  OutputPlan plan;
  const Value manifest = Value::map();
  std::unordered_set<std::string> taken;
  std::vector<std::string> cast;
  for (const auto& [name, tensor] : sorted) {
    const std::string file = file_name_for(name, separator, taken);
    manifest.add(name, Value::map({{"filename", file}, {"shape", Value::list_of(tensor->shape)}}));
    if (tensor->dtype != DType::kFloat32) cast.push_back(tensor->name);
    Layout layout(
        converted(tensor->source, tensor->dtype, DType::kFloat32, text("{}: tensor {}", checkpoint.path, quote(name))));
    plan.add(join_path(folder_of(target.path), file), std::move(layout));
  }
  if (!cast.empty())
    target.observer.note(text("converted to float32, which is all that deeplearn.js reads: {}", some_of(cast)));
  plan.add(target.path, Layout(to_json(manifest, {.indent = 2, .ascii = true})));
  return plan;
}

}  // namespace

Format deeplearn_format() {
  return {.name = "deeplearn",
          .default_file = "manifest.json",
          .read = read_deeplearn,
          .write = write_deeplearn,
          .holds = can_widen,
          .framework = Framework::kTensorFlow,
          .opens_by_json = true};
}

}  // namespace tensorkeep
