#include "formats/nemo.h"

#include <set>

#include "containers/json.h"
#include "containers/yaml.h"
#include "formats/torch/torch.h"
#include "io/inflate.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kNemoWeights = "model_weights.ckpt";
constexpr std::string_view kNemoConfiguration = "model_config.yaml";

std::optional<Checkpoint> read_nemo(const Input& input) {
  // Before NeMo 1.7 they were gzipped. No other gzip file is unpacked to find out.
  const bool is_gzipped = input.head.starts_with("\x1f\x8b") && extension_of(input.path) == ".nemo";
  if (!is_gzipped && !looks_like_tar(input.head)) return std::nullopt;
  auto origin = std::make_shared<NemoOrigin>();
  origin->members = read_tar(is_gzipped ? gunzipped(input.file) : input.file);
  if (std::ranges::count(origin->members, kNemoConfiguration, &TarMember::name) == 0) return std::nullopt;
  for (const TarMember& member : origin->members) {
    if (!member.content) fail("{} in the archive is a link, or no plain file", quote(member.name));
  }
  const auto weights = std::ranges::find(origin->members, kNemoWeights, &TarMember::name);
  if (weights == origin->members.end())
    fail(
        "its weights are not in one {}, as when the model was split over several GPUs\n  hint: unpack it with tar, and "
        "open the folder of its weights",
        kNemoWeights);
  Checkpoint model = with_context(kNemoWeights, [&] { return torch::read_zip(ZipReader(weights->content)); });
  origin->members.erase(weights);
  for (const Tensor& tensor : model.tensors) origin->weights.push_back(tensor.name);
  model.format = "nemo";
  model.description = "NeMo archive";
  model.origin = std::move(origin);
  return model;
}

OutputPlan write_nemo(const Checkpoint& checkpoint, const Target& target) {
  const auto* origin = checkpoint.origin_as<NemoOrigin>();
  if (!origin)
    fail(
        "{}: a .nemo archive needs a configuration and a tokenizer, and {} has none\n  hint: give --like an archive of "
        "the same model",
        target.path, checkpoint.path);
  const auto tensors = checkpoint.by_name();
  for (const std::string& name : origin->weights) {
    if (!tensors.contains(name))
      fail("NeMo needs the weight {}, under that name\n  hint: write a .safetensors or .ckpt file", quote(name));
  }
  // NeMo loads a bare state dict.
  Checkpoint weights{.tensors = checkpoint.tensors};
  Value state = Value::map();
  for (const Tensor& tensor : weights.tensors) state.add(tensor.name, Value::tensor(tensor.name));
  std::vector<std::pair<std::string, Layout>> members;
  members.reserve(origin->members.size() + 1);
  for (const auto& [name, content] : origin->members) members.emplace_back(name, Layout(content));
  members.emplace_back(kNemoWeights, torch::zip_of(state, weights));
  OutputPlan plan;
  plan.add(target.path, tar_of(members));
  return plan;
}

/// Their content, as their names start with random digits.
std::multiset<std::string> tokenizer_files_of(const NemoOrigin& archive) {
  std::multiset<std::string> files;
  for (const auto& [name, content] : archive.members) {
    if (contains(name, "tokenizer") || contains(name, "vocab")) files.insert(read_all(*content, limits::kHeaderBytes));
  }
  return files;
}

}  // namespace

Value NemoOrigin::configuration() const {
  const SourcePtr& file = std::ranges::find(members, kNemoConfiguration, &TarMember::name)->content;
  const Value whole =
      with_context(kNemoConfiguration, [&] { return parse_dumped_yaml(read_all(*file, limits::kHeaderBytes)); });
  return whole["model"].is(Value::Kind::kMap) ? whole["model"] : whole;
}

std::vector<std::string> NemoOrigin::labels() const {
  const Value settings = configuration();
  std::vector<std::string> names;
  for (const Value& listed : {settings["joint"]["vocabulary"], settings["decoder"]["vocabulary"], settings["labels"]}) {
    for (const Value& label : listed.items()) names.push_back(label.str_or(to_json(label)));
    if (!names.empty()) break;
  }
  return names;
}

std::string NemoOrigin::difference_from(const Origin& other) const {
  const auto* archive = dynamic_cast<const NemoOrigin*>(&other);
  if (!archive) return "";
  if (archive->labels() != labels()) return "their vocabularies";
  return labels().empty() && tokenizer_files_of(*archive) != tokenizer_files_of(*this) ? "their tokenizers" : "";
}

Format nemo_format() {
  return {.name = "nemo",
          .extensions = {".nemo"},
          .default_file = "model.nemo",
          .read = read_nemo,
          .write = write_nemo,
          .holds = torch::holds,
          .framework = Framework::kPyTorch,
          .handles_ties = true,
          .is_whole_model = true};
}

}  // namespace tensorkeep
