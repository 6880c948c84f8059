#include "store/step_writer.h"

#include "containers/json.h"
#include "containers/tree_json.h"
#include "conventions/tensor_facts.h"
#include "io/output.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

struct PlacedFile {
  std::string name;
  ListedFile listed;
  StepFile file;
  /// Set once it is in the step.
  std::shared_ptr<const Copies::Copy> copy;
};

/// Empty if the file is too small to be reused, or if it is known to have changed.
std::string content_of(const StepFile& file, const std::vector<SourcePtr>& sources, const ContentHashes& hashes) {
  if (file.layout().size() < kSmallestReusedBytes) return "";
  std::string all = file.header();
  for (const SourcePtr& source : sources) {
    if (hashes.of(source).empty()) return "";
    all += hashes.of(source);
  }
  return hash_of(bytes_of(all));
}

std::vector<PlacedFile> lay_out(const std::map<std::string, TensorGroup>& groups, StepPart& part) {
  const std::string_view framework = framework_tag(part.checkpoint, true);
  std::vector<PlacedFile> files;
  for (const auto& [name, group] : groups) {
    StepFile file(group.tensors, group.holds, framework);
    std::vector<SourcePtr> sources(group.tensors.size());
    std::ranges::transform(group.tensors, sources.begin(), &Tensor::source);
    const ListedFile listed{.holds = group.holds,
                            .part = group.part,
                            .is_unchanged = group.is_unchanged,
                            .content = content_of(file, sources, part.hashes)};
    files.push_back({name, listed, std::move(file)});
  }
  for (const auto& [name, source] : part.side_files) {
    StepFile file(source);
    part.hashes.take({source});
    const ListedFile listed{.holds = Holds::kSideFile, .content = content_of(file, {source}, part.hashes)};
    files.push_back({name, listed, std::move(file)});
  }
  return files;
}

/// Where a tensor's bytes went.
struct StoredTensor {
  const std::string* file = nullptr;
  const FileChecksums::OfTensor* checksums = nullptr;
};

Value describe_stored(const Tensor& tensor, const StoredTensor& stored, const std::string& hash) {
  const Placement place = tensor.placement.value_or(Placement{tensor.shape, Shape(tensor.shape.size())});
  const Value piece = Value::map({{"file", *stored.file},
                                  {"offset", stored.checksums->offset},
                                  {"start", Value::list_of(place.start)},
                                  {"shape", Value::list_of(tensor.shape)},
                                  {"crc32c", Value::list_of(stored.checksums->blocks)}});
  if (!hash.empty()) piece.add("hash", hash);
  return Value::map({{"name", tensor.whole_name()},
                     {"role", name_of(tensor.role)},
                     {"dtype", name_of(tensor.dtype)},
                     {"shape", Value::list_of(place.whole_shape)},
                     {"pieces", Value::list({piece})}});
}

Value stated_roles_of(const Checkpoint& checkpoint) {
  Value roles = Value::map();
  for (const auto& [path, role] : checkpoint.stated_roles) {
    if (is_utf8(path)) roles.add(path, name_of(role));
  }
  return roles;
}

Value receipt_for(const StepPart& part, const std::vector<PlacedFile>& files, const Observer& observer) {
  const Checkpoint& checkpoint = part.checkpoint;
  const Value listed_files = Value::map();
  std::unordered_map<std::string_view, StoredTensor> stored;
  for (const PlacedFile& placed : files) {
    const FileChecksums& sums = placed.copy->checksums;
    ListedFile listed = placed.listed;
    listed.size = placed.file.layout().size();
    listed.checksum = sums.checksum;
    listed.checked_size = sums.checked_size;
    listed.copy = placed.copy->token;
    listed_files.add(placed.name, to_value(listed));
    for (const auto& [name, of_tensor] : sums.tensors) stored[name] = {&placed.name, &of_tensor};
  }
  const std::vector<std::size_t> ties = checkpoint.ties();
  const Value tensors = Value::list();
  const Value diverged = Value::list();
  std::string weights;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    const Tensor& tensor = checkpoint.tensors[i];
    const Tensor& original = checkpoint.tensors[ties[i]];
    const StoredTensor& place = stored.at(original.name);
    if (ties[i] == i) {
      tensors.push_back(describe_stored(tensor, place, part.hashes.of(tensor.source)));
    } else {
      tensors.push_back(Value::map(
          {{"name", tensor.whole_name()}, {"role", name_of(tensor.role)}, {"same_as", original.whole_name()}}));
    }
    if (!place.checksums->is_weight) continue;
    if (place.checksums->diverged) diverged.push_back(tensor.name);
    for (const std::uint32_t block : place.checksums->blocks) weights += text("{} ", block);
  }
  const Value metadata = Value::map();
  for (const auto& [key, content] : checkpoint.metadata) metadata.add(key, content);
  std::vector<std::string> left_out;
  const Value tree = encode_tree(checkpoint.tree, left_out);
  if (!left_out.empty())
    observer.note(text("left out the classes of objects, which a run cannot hold: {}", some_of(left_out)));
  return Value::map({{"files", listed_files},
                     {"tensors", tensors},
                     {"diverged", diverged},
                     {"weights", weights.empty() ? Value() : Value(crc_of(weights))},
                     {"metadata", metadata},
                     {"framework", name_of(checkpoint.framework)},
                     {"roles", stated_roles_of(checkpoint)},
                     {"tree", tree}});
}

}  // namespace

Value StepWriter::write(const std::string& step, StepPart part, const EarlierSteps& earlier, const Observer& observer) {
  try {
    if (!grouping_.has_seen_a_save() && !earlier.newest.empty())
      grouping_.learn_from(read_step_manifest(*fs_, join_path(run_, earlier.newest[0])));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then all is written, as in a new run.
  }
  std::vector<PlacedFile> files = lay_out(grouping_.group(part.checkpoint, part.hashes), part);
  copies_.look_back(earlier, step);
  OutputPlan plan;
  for (PlacedFile& placed : files) {
    if (!placed.listed.content.empty())
      placed.copy = copies_.reuse(placed.file, placed.listed.content, step, placed.name, observer);
    if (!placed.copy) plan.add(join_path(join_path(run_, step), placed.name), placed.file.layout());
  }
  if (!plan.files.empty()) write_output(plan, {.allowed = true, .is_new_folder = true}, {observer, fs_});
  for (PlacedFile& placed : files) {
    if (!placed.copy) placed.copy = copies_.add(placed.file, placed.listed.content, step, placed.name);
  }
  Value receipt = receipt_for(part, files, observer);
  receipt.add("damaged_steps", Value::list_of(copies_.damaged_steps()));
  return receipt;
}

}  // namespace tensorkeep
