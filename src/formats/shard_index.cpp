#include "formats/shard_index.h"

#include <map>

#include "formats/safetensors.h"
#include "formats/torch/torch.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

Checkpoint read_shard(const Input& shard) {
  for (const Format& format : {safetensors_format(), torch_format()}) {
    if (auto checkpoint = format.read(shard)) {
      checkpoint->format = format.name;
      return *std::move(checkpoint);
    }
  }
  damaged("neither a safetensors nor a PyTorch file");
}

std::optional<Checkpoint> read_shards(const Input& input) {
  const Value& weight_map = input.json()["weight_map"];
  if (!weight_map.is(Value::Kind::kMap)) return std::nullopt;
  check_tensor_count(weight_map.entries().size());
  std::map<std::string, std::vector<std::string>> names_by_shard;
  for (const auto& [name, shard] : weight_map.entries()) names_by_shard[shard.str()].push_back(name.str());

  Checkpoint whole{.format = "safetensors"};
  for (const auto& [file, names] : names_by_shard) {
    input.open_part(file, whole);
    const Checkpoint shard =
        with_context(whole.files.back(), [&] { return read_shard(Input(input.fs, whole.files.back())); });
    auto unlisted = shard.by_name();
    for (const std::string& name : names) {
      const auto found = unlisted.find(name);
      if (found == unlisted.end())
        damaged("the index puts tensor {} in {}, which does not hold it", quote(name), quote(file));
      whole.tensors.push_back(*found->second);
      unlisted.erase(found);
    }
    if (!unlisted.empty())
      damaged("{} holds tensor {}, which the index does not put there", quote(file), quote(unlisted.begin()->first));
    whole.format = shard.format;
    whole.metadata.insert(shard.metadata.begin(), shard.metadata.end());
  }
  whole.description =
      text("{} in {}", whole.format == "torch" ? "PyTorch" : "safetensors", count_of(names_by_shard.size(), "shard"));
  adopt_embedded_tree(whole);
  return whole;
}

}  // namespace

Format shard_index_format() { return {.name = "shard index", .read = read_shards}; }

}  // namespace tensorkeep
