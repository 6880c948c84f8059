#include "formats/safetensors.h"

#include "containers/json.h"
#include "containers/tree_json.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using D = DType;

constexpr DTypeCode<std::string_view> kSafetensorsTypes[] = {
    {"BOOL", D::kBool},
    {"U8", D::kUInt8},
    {"I8", D::kInt8},
    {"I16", D::kInt16},
    {"U16", D::kUInt16},
    {"I32", D::kInt32},
    {"U32", D::kUInt32},
    {"I64", D::kInt64},
    {"U64", D::kUInt64},
    {"F16", D::kFloat16},
    {"BF16", D::kBFloat16},
    {"F32", D::kFloat32},
    {"F64", D::kFloat64},
    {"C64", D::kComplex64},
    {"F8_E5M2", D::kFloat8E5M2},
    {"F8_E4M3", D::kFloat8E4M3FN},
    {"F8_E8M0", D::kFloat8E8M0FNU},
    {"F8_E4M3FNUZ", D::kFloat8E4M3FNUZ},
    {"F8_E5M2FNUZ", D::kFloat8E5M2FNUZ},
    {"F4", D::kFloat4E2M1FN},
    {"F6_E2M3", D::kFloat6E2M3FN},
    {"F6_E3M2", D::kFloat6E3M2FN},
};

constexpr std::string_view kMetadata = "__metadata__";
const char* const kTreeKey = "tensorkeep.tree";
const char* const kTiesKey = "tensorkeep.tied";

struct Stored {
  std::uint64_t begin;
  std::uint64_t end;
  Tensor tensor;
};

Stored read_entry(const std::string& name, const Value& entry) {
  const auto dtype = dtype_for(kSafetensorsTypes, entry.at("dtype").str());
  if (!dtype) fail("unknown dtype {}", quote(entry["dtype"].str()));
  const Value& offsets = entry.at("data_offsets");
  return {static_cast<std::uint64_t>(offsets.item(0).integer()),
          static_cast<std::uint64_t>(offsets.item(1).integer()),
          {.name = name, .dtype = *dtype, .shape = entry.at("shape").integers()}};
}

Value parse_header(std::string_view json) {
  constexpr std::string_view kShortestEntry = R"("":{"dtype":"U8","shape":[],"data_offsets":[0,1]},)";
  if (json.size() > limits::kTensors * kShortestEntry.size()) check_tensor_count(count_json_keys(json, kMetadata));
  return parse_json(json);
}

std::optional<Checkpoint> read_safetensors(const Input& input) {
  if (input.head.size() < 10 || input.head[8] != '{' || load<std::uint64_t>(input.head.data()) >> 40)
    return std::nullopt;
  const auto header_size = load<std::uint64_t>(input.head.data());
  if (header_size > limits::kHeaderBytes)
    fail("the header has {} bytes; the limit is {}", header_size, limits::kHeaderBytes);
  const Value header = parse_header(read_range(*input.file, 8, header_size));

  Checkpoint checkpoint{.description = "safetensors"};
  std::vector<Stored> stored;
  stored.reserve(header.entries().size());
  checkpoint.tensors.reserve(header.entries().size());
  for (const Value::Entry& entry : header.entries()) {
    const std::string& name = entry.first.str();
    if (name == kMetadata) {
      for (const auto& [key, content] : entry.second.entries()) checkpoint.metadata[key.str()] = content.str();
    } else {
      stored.push_back(with_context("tensor " + quote(name), [&] { return read_entry(name, entry.second); }));
    }
  }
  const auto place = [](const Stored& one) { return std::pair(one.begin, one.end); };
  if (!std::ranges::is_sorted(stored, {}, place)) std::ranges::stable_sort(stored, {}, place);
  const std::uint64_t data = 8 + header_size;
  std::uint64_t done = 0;
  for (auto& [begin, end, tensor] : stored) {
    if (begin != done || end < begin)
      damaged("tensor {} lies at {}..{}, but the one before it ends at {}", quote(tensor.name), begin, end, done);
    if (end > input.file->size() - data) {
      damaged("tensor {} ends at byte {}, but the file has {} bytes\n  hint: it looks cut short", quote(tensor.name),
              data + end, input.file->size());
    }
    tensor.source = slice(input.file, data + begin, end - begin);
    checkpoint.tensors.push_back(std::move(tensor));
    done = end;
  }
  if (data + done != input.file->size()) damaged("{} bytes follow the last tensor", input.file->size() - data - done);
  adopt_embedded_tree(checkpoint);
  return checkpoint;
}

bool is_flat(const Value& tree) {
  return tree.is(Value::Kind::kMap) && std::ranges::all_of(tree.entries(), [](const Value::Entry& entry) {
           return entry.first.is(Value::Kind::kString) && entry.second.is(Value::Kind::kTensor);
         });
}

Value metadata_for(const Checkpoint& checkpoint, const Observer& observer) {
  Value metadata = Value::map();
  for (const auto& [key, content] : checkpoint.metadata) metadata.add(key, content);
  if (!checkpoint.tree.is_null() && !is_flat(checkpoint.tree)) {
    std::vector<std::string> left_out;
    metadata.set(kTreeKey, to_json(encode_tree(checkpoint.tree, left_out)));
  }
  // On record for people only: another tool may change one of the copies, so readers do not rely on it.
  const Value tied = Value::map();
  std::vector<std::string> copies;
  const auto ties = checkpoint.ties();
  for (std::size_t i = 0; i < ties.size(); ++i) {
    if (ties[i] == i) continue;
    tied.add(checkpoint.tensors[i].name, checkpoint.tensors[ties[i]].name);
    copies.push_back(checkpoint.tensors[i].name);
  }
  metadata.erase(kTiesKey);
  if (!copies.empty()) metadata.set(kTiesKey, to_json(tied));
  observer.tally("stored twice, as the format has no ties", "tensor", copies);
  return metadata;
}

Layout lay_out(std::span<const Tensor> tensors, const Value& metadata) {
  SafetensorsFile file(tensors, metadata);
  Layout layout(std::move(file.header));
  for (const Tensor* tensor : file.order) layout.add(tensor->source);
  return layout;
}

OutputPlan write_safetensors(const Checkpoint& checkpoint, const Target& target) {
  const Value metadata = metadata_for(checkpoint, target.observer);
  const std::string single = without_suffix(target.path, ".index.json");
  const std::string stem = without_suffix(single, ".safetensors");
  OutputPlan plan;
  plan.supersedes = [single = base_name(single), stem = base_name(stem)](const std::string& name) {
    static const Pattern kShard(R"(-\d{5}-of-\d{5}\.safetensors$)");
    return name == single || name == single + ".index.json" ||
           (name.starts_with(stem) && kShard.match(name.substr(stem.size())));
  };
  const auto shards = split_into_shards(checkpoint.tensors, target.shard_size);
  if (shards.size() == 1 && single == target.path) {
    plan.old_main_files = {single + ".index.json"};
    plan.add(single, lay_out(shards[0], metadata));
    return plan;
  }
  const Value weight_map = Value::map();
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string path = text("{}-{:05}-of-{:05}.safetensors", stem, i + 1, shards.size());
    plan.add(path, lay_out(shards[i], metadata));
    metadata.erase(kTreeKey);
    for (const Tensor& tensor : shards[i]) {
      weight_map.add(tensor.name, base_name(path));
      total += tensor.source->size();
    }
  }
  const Value index = Value::map({{"metadata", Value::map({{"total_size", total}})}, {"weight_map", weight_map}});
  plan.add(single + ".index.json", Layout(to_json(index, {.indent = 2}) + "\n"));
  return plan;
}

}  // namespace

SafetensorsFile::SafetensorsFile(std::span<const Tensor> tensors, const Value& metadata) {
  for (const Tensor& tensor : tensors) order.push_back(&tensor);
  // Widest elements first, so that every tensor is aligned.
  std::ranges::stable_sort(order, std::greater(), [](const Tensor* tensor) { return size_of(tensor->dtype); });
  const Value entries = Value::map();
  if (!metadata.entries().empty()) entries.add(kMetadata, metadata);
  std::uint64_t offset = 0;
  for (const Tensor* tensor : order) {
    const auto type = code_for(kSafetensorsTypes, tensor->dtype);
    if (!type || tensor->name == kMetadata || !is_utf8(tensor->name)) {
      fail("safetensors cannot hold a tensor named {} of dtype {}", quote(tensor->name), name_of(tensor->dtype));
    }
    if (tensor->count() % info(tensor->dtype).block_elements != 0)
      fail("safetensors cannot hold {}, whose {} elements of {} end within a byte", quote(tensor->name),
           tensor->count(), name_of(tensor->dtype));
    const std::uint64_t end = offset + tensor->source->size();
    entries.add(tensor->name, Value::map({{"dtype", *type},
                                          {"shape", Value::list_of(tensor->shape)},
                                          {"data_offsets", Value::list({offset, end})}}));
    offset = end;
  }
  std::string json = to_json(entries);
  json.resize(round_up(json.size(), 8), ' ');
  if (json.size() > limits::kHeaderBytes) {
    fail("the safetensors header would have {} bytes; the limit is {}\n  hint: use --model-only or --shard-size",
         json.size(), limits::kHeaderBytes);
  }
  append<std::uint64_t>(header, json.size());
  header += json;
}

void adopt_embedded_tree(Checkpoint& checkpoint) {
  if (const auto embedded = checkpoint.metadata.find(kTreeKey); embedded != checkpoint.metadata.end()) {
    const Value tree = decode_tree(parse_json(embedded->second));
    auto unplaced = checkpoint.by_name();
    bool fits = true;
    visit(tree, [&](const Value& value, const std::string&) {
      fits = fits && (!value.is(Value::Kind::kTensor) || unplaced.erase(value.str()) == 1);
      return true;
    });
    if (fits && unplaced.empty()) {
      checkpoint.tree = tree;
      checkpoint.metadata.erase(embedded);
    }
  }
  assign_roles(checkpoint);
}

Format safetensors_format() {
  return {.name = "safetensors",
          .extensions = {".safetensors", ".safetensors.index.json"},
          .default_file = "model.safetensors",
          .read = read_safetensors,
          .write = write_safetensors,
          .holds = [](DType dtype) { return code_for(kSafetensorsTypes, dtype).has_value(); },
          .keeps = Keeps::kPlainValues,
          .keeps_metadata = true,
          .can_shard = true,
          .fits_model_folder = true,
          .names_framework = true,
          .handles_ties = true};
}

}  // namespace tensorkeep
