#include "containers/json.h"
#include "containers/ocdbt.h"
#include "conventions/file_names.h"
#include "formats/orbax/orbax.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::orbax {
namespace {

constexpr std::string_view kStepFile = "_CHECKPOINT_METADATA";

/// Empty if the step is whole, as far as its own record tells.
std::string lack_of_step(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names) {
  Value step;
  try {
    step = parse_json(fs.read(join_path(folder, kStepFile)));
  } catch (const DamagedError&) {
    return text("its {} is damaged", kStepFile);
  }
  // Where a folder cannot be renamed, a save is written under its final name.
  const bool has_begun = !step["init_timestamp_nsecs"].is_null();
  if (has_begun && step["commit_timestamp_nsecs"].is_null() && !std::ranges::binary_search(names, "commit_success.txt"))
    return "Orbax has not committed it";
  if (!step["item_handlers"].is(Value::Kind::kMap)) return "";
  for (const auto& [item, handler] : step["item_handlers"].entries()) {
    const std::string type = handler.str_or("");
    const bool holds_arrays = contains(type, "PyTree") || contains(type, "StandardCheckpointHandler");
    const auto item_has = [&, path = join_path(folder, base_name(item.str()))](std::string_view name) {
      return fs.exists(join_path(path, name));
    };
    if (holds_arrays && !item_has(kTreeFile) && !item_has("checkpoint"))
      return text("its item {} is missing, or has no {}", quote(item.str()), kTreeFile);
  }
  return "";
}

/// The arrays' folders have any names, so all is the item's that is not plainly something else.
bool belongs_to_item(const std::string& name) {
  if (name == "_strings.json" || name == "checkpoint") return true;
  return !names_side_file(name) && !names_training_record(name);
}

}  // namespace

std::optional<Claim> find_claim(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names) {
  const auto has = [&](std::string_view name) { return std::ranges::binary_search(names, name); };
  const bool is_item = has(kTreeFile) || has(kOcdbtManifest) || has("_sharding");
  Claim claim{.main = std::string(is_item ? kTreeFile : kStepFile),
              .reason = {Evidence::kStated, "it is a part of an Orbax checkpoint"},
              .may_be_state = true};
  if (has(kStepFile)) claim.lack = lack_of_step(fs, folder, names);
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
