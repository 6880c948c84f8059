#include "formats/tf/checkpoint.h"

#include "conventions/roles.h"
#include "core/pattern.h"
#include "formats/tf/graph_file.h"
#include "formats/tf/protos.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace tf {
namespace {

std::string find_graph(FileSystem& fs, const std::string& prefix) {
  if (base_name(prefix) == "variables") {
    const std::string above =
        base_name(folder_of(prefix)) == "variables" ? folder_of(folder_of(prefix)) : join_path(folder_of(prefix), "..");
    if (auto saved_model = find_saved_model(fs, above)) return *saved_model;
  }
  return fs.is_file(prefix + ".meta") ? prefix + ".meta" : "";
}

std::optional<std::int64_t> find_step(const Checkpoint& checkpoint) {
  if (const auto number = Pattern(R"(-(\d+)$)").search(checkpoint.path)) return parse_int((*number)[1]);
  for (const char* name :
       {"global_step", "step/.ATTRIBUTES/VARIABLE_VALUE", "save_counter/.ATTRIBUTES/VARIABLE_VALUE"}) {
    const Tensor* counter = checkpoint.find(name);
    if (!counter || counter->dtype != DType::kInt64 || counter->source->size() != 8) continue;
    // Unverified, so that listing a file with damaged data still works.
    return load<std::int64_t>(read_range(*counter->source, 0, 8).data());
  }
  return std::nullopt;
}

std::optional<Checkpoint> read(const Input& input) {
  const bool starts_like_table =
      input.head.size() > 2 && input.head.starts_with(std::string_view("\0\0", 2)) && input.head[2] != 0;
  if (!starts_like_table && !SortedTable::matches(*input.file)) return std::nullopt;
  const SortedTable table(input.file);
  const auto first_entry = table.find("");
  if (!first_entry) damaged("the table has no header, so it is not a TensorFlow checkpoint");
  const Message header(*first_entry);
  Checkpoint checkpoint = header.bytes(1) ? read_v1(input) : read_bundle(input, table, header);
  checkpoint.path = prefix_of(input.path).value_or(input.path);
  checkpoint.step = find_step(checkpoint);

  auto origin = std::make_shared<CheckpointOrigin>();
  origin->fs = input.fs.shared_from_this();
  origin->graph_path = find_graph(input.fs, checkpoint.path);
  if (contains(base_name(origin->graph_path), "saved_model.pb")) checkpoint.description = "TensorFlow SavedModel";
  std::unordered_map<std::string, Role> roles;
  if (const Tensor* objects = checkpoint.find(kObjectGraphKey);
      objects && objects->dtype == DType::kString && objects->count() == 1) {
    roles = with_context("the object graph", [&] { return origin->objects.emplace(objects->strings()[0]).roles(); });
  }
  for (Tensor& tensor : checkpoint.tensors) {
    const auto known = roles.find(tensor.name);
    tensor.role = known != roles.end() ? known->second : role_from_name(tensor.name);
    tensor.checksummed = true;
  }
  checkpoint.origin = std::move(origin);
  return checkpoint;
}

}  // namespace

Value CheckpointOrigin::describe() const {
  if (graph_path.empty()) return Value::map();
  return with_context(graph_path, [&] { return GraphFile::open(*fs, graph_path).describe(); });
}

std::vector<Tensor> CheckpointOrigin::constants() const {
  if (graph_path.empty()) return {};
  return GraphFile::open(*fs, graph_path).constants();
}

std::optional<std::string> prefix_of(std::string_view path) {
  static const Pattern kPart(R"((?s)(.+?)(\.index|\.meta|(\.data)?-\d{5}-of-\d{5})$)");
  const auto parts = kPart.match(path);
  return parts ? std::optional<std::string>((*parts)[1]) : std::nullopt;
}

std::optional<std::string> main_file(FileSystem& fs, const std::string& prefix) {
  if (fs.is_file(prefix + ".index")) return prefix + ".index";
  if (fs.is_file(prefix)) return prefix;
  const std::string first_shard = base_name(prefix) + "-00000-of-";
  for (const std::string& name : fs.list(folder_of(prefix))) {
    if (name.starts_with(first_shard) && name.size() == first_shard.size() + 5)
      return join_path(folder_of(prefix), name);
  }
  return std::nullopt;
}

std::string data_path(std::string_view prefix, std::int64_t shard, std::int64_t shards) {
  return text("{}.data-{:05}-of-{:05}", prefix, shard, shards);
}

}  // namespace tf

Format tf_format() {
  return {.name = "tf",
          .extensions = {".index"},
          .default_file = "model.ckpt",
          .read = tf::read,
          .write = tf::write_bundle,
          .holds = [](DType dtype) { return tf::code_of(dtype).has_value(); },
          .can_shard = true,
          .framework = Framework::kTensorFlow,
          .opens_by_prefix = true,
          .holds_object_graph = true,
          // The graph lies in a file of its own, which is not written.
          .keeps_origin = [](const Checkpoint&) { return false; }};
}

}  // namespace tensorkeep
