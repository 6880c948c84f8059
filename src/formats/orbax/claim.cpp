#include "containers/json.h"
#include "containers/ocdbt.h"
#include "conventions/file_names.h"
#include "core/limits.h"
#include "formats/orbax/orbax.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::orbax {
namespace {

constexpr std::string_view kStepFile = "_CHECKPOINT_METADATA";

constexpr std::string_view kCommitFile = "commit_success.txt";

/// What a step lacks, by its own record. Both are empty if it is whole.
struct StepLacks {
  std::string of_model;
  std::string to_resume;
};

bool is_cut_json(FileSystem& fs, const std::string& path) {
  const auto info = fs.stat(path);
  if (!info || info->is_directory || info->size > limits::kHeaderBytes) return false;
  try {
    check_json(fs.read(path));
    return false;
  } catch (const DamagedError&) {
    return true;
  }
}

void check_item(FileSystem& fs, const std::string& folder, const std::string& item, const std::string& handler,
                StepLacks& lacks) {
  const std::string path = join_path(folder, base_name(item));
  const auto item_has = [&](std::string_view name) { return fs.exists(join_path(path, name)); };
  if (contains(handler, "PyTree") || contains(handler, "StandardCheckpointHandler")) {
    // People delete the optimizer's item to save space, and still want the model.
    if (!item_has(kTreeFile) && !item_has("checkpoint"))
      (names_training_state(item) ? lacks.to_resume : lacks.of_model) =
          text("its item {} is missing, or has no {}", quote(item), kTreeFile);
    return;
  }
  // An empty folder does not survive in a bucket, and a handler of the user's may write nothing.
  if (handler.starts_with("orbax.") && !fs.exists(path)) lacks.to_resume = text("its item {} is missing", quote(item));
  for (const std::string& name : contains(handler, ".Json") ? fs.list(path) : std::vector<std::string>()) {
    if (name != kCommitFile && !name.starts_with('.') && is_cut_json(fs, join_path(path, name)))
      lacks.to_resume = text("{} is not whole JSON", join_path(item, name));
  }
}

StepLacks lacks_of_step(FileSystem& fs, const std::string& folder, const std::set<std::string>& names) {
  Value step;
  try {
    step = parse_json(fs.read(join_path(folder, kStepFile)));
  } catch (const DamagedError&) {
    return {text("its {} is damaged", kStepFile)};
  }
  // Where a folder cannot be renamed, a save is written under its final name.
  const bool has_begun = !step["init_timestamp_nsecs"].is_null();
  if (has_begun && step["commit_timestamp_nsecs"].is_null() && !names.contains(std::string(kCommitFile)))
    return {"Orbax has not committed it"};
  StepLacks lacks;
  if (!step["item_handlers"].is(Value::Kind::kMap)) return lacks;
  for (const auto& [item, handler] : step["item_handlers"].entries())
    check_item(fs, folder, item.str(), handler.str_or(""), lacks);
  return lacks;
}

/// The arrays' folders have any names, so all is the item's that is not plainly something else.
bool belongs_to_item(const std::string& name) {
  if (name == "_strings.json" || name == "checkpoint" || name == kCommitFile) return true;
  return !names_side_file(name) && !names_training_record(name);
}

}  // namespace

std::optional<Claim> find_claim(FileSystem& fs, const std::string& folder, const std::set<std::string>& names) {
  const auto has = [&](std::string_view name) { return names.contains(std::string(name)); };
  const bool is_item = has(kTreeFile) || has(kOcdbtManifest) || has("_sharding");
  Claim claim{.main = std::string(is_item ? kTreeFile : kStepFile),
              .reason = {Evidence::kStated, "it is a part of an Orbax checkpoint"},
              .may_be_state = true};
  const StepLacks lacks = has(kStepFile) ? lacks_of_step(fs, folder, names) : StepLacks();
  claim.lack = lacks.of_model;
  if (!is_item && claim.lack.empty() && !lacks.to_resume.empty()) {
    claim.lack = lacks.to_resume;
    claim.is_state = true;
  }
  if (!is_item) return claim.lack.empty() ? std::nullopt : std::optional(claim);
  std::ranges::copy_if(names, std::back_inserter(claim.others), belongs_to_item);
  if (has(kTreeFile)) return claim;
  claim.main = has(kOcdbtManifest) ? kOcdbtManifest : "_sharding";
  if (has("checkpoint")) {
    claim.refusal = text("this Orbax checkpoint is from before {}\n  hint: restore it, and save it again", kTreeFile);
  } else if (claim.lack.empty()) {
    claim.lack = text("{}, the list of its arrays, is missing", kTreeFile);
  }
  return claim;
}

}  // namespace tensorkeep::orbax
