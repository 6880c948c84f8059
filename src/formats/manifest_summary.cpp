#include <array>

#include "containers/json.h"
#include "containers/tree_json.h"
#include "core/limits.h"
#include "formats/manifest.h"
#include "io/crc.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kSeal = R"(,"crc32c":)";
/// No member before this one has a list under a key that a user chose.
constexpr std::string_view kStartOfTensors = R"(,"tensors":[)";
constexpr std::array<std::string_view, 5> kNamesOfHolds = {"all", "model", "state", "other", "side"};

void check_seal(std::string_view json) {
  const std::size_t seal = json.rfind(kSeal);
  if (seal == std::string_view::npos || trim(json.substr(seal)) != text("{}{}}}", kSeal, crc_of(json.substr(0, seal))))
    damaged("it is damaged: it fails its checksum");
}

Value with_version_checked(Value manifest) {
  if (const std::int64_t version = manifest.at("version").integer(); version > kStepVersion) {
    fail("it is of format version {}, and this tensorkeep reads up to {}\n  hint: upgrade tensorkeep", version,
         kStepVersion);
  }
  return manifest;
}

std::string manifest_text(FileSystem& fs, const std::string& path) {
  return read_all(*fs.open(path), limits::kDocumentBytes);
}

StepSummary summary_from(const Value& manifest) {
  StepSummary summary;
  summary.version = manifest.at("version").integer();
  summary.step = manifest.at("step").integer();
  summary.time = manifest.at("time").number();
  if (!manifest["weights"].is_null()) summary.weights = manifest["weights"].integers();
  for (const auto& [name, described] : manifest.at("files").entries()) {
    path_inside("", name.str());
    summary.files[name.str()] = listed_file_from(described);
  }
  if (summary.version == 1) return summary;
  summary.finite = manifest.at("finite").truthy();
  summary.has_optimizer = manifest["has_optimizer"].truthy();
  summary.journal_length = manifest.at("journal_length").integer();
  summary.criterion.metric = decode_tree(manifest["metric"]).str_or("");
  if (!manifest["mode"].is_null()) summary.criterion.mode = parse_mode(manifest["mode"].str());
  const Value metrics = decode_tree(manifest["metrics"]);
  for (const auto& [name, score] : metrics.entries()) summary.metrics[name.str()] = score.number();
  return summary;
}

}  // namespace

std::string_view name_of(Holds holds) { return kNamesOfHolds[static_cast<std::size_t>(holds)]; }

Value to_value(const ListedFile& file) {
  Value described = Value::map({{"holds", name_of(file.holds)}, {"size", file.size}});
  if (file.holds == Holds::kSideFile) {
    described.add("crc32c", file.checksum);
  } else {
    described.add("header_size", file.checked_size);
    described.add("header_crc32c", file.checksum);
  }
  if (!file.part.empty() && is_utf8(file.part)) described.add("part", file.part);
  if (file.is_unchanged) described.add("unchanged", true);
  if (!file.content.empty()) {
    described.add("content", file.content);
    described.add("copy", file.copy);
  }
  return described;
}

ListedFile listed_file_from(const Value& described) {
  const auto* named = std::ranges::find(kNamesOfHolds, described["holds"].str_or("all"));
  ListedFile file{
      .holds = named == kNamesOfHolds.end() ? Holds::kAll : static_cast<Holds>(named - kNamesOfHolds.begin()),
      .part = described["part"].str_or(""),
      .size = static_cast<std::uint64_t>(described.at("size").integer()),
      .is_unchanged = described["unchanged"].truthy(),
      .content = described["content"].str_or(""),
      .copy = described["copy"].str_or("")};
  const bool is_side_file = file.holds == Holds::kSideFile;
  file.checksum = static_cast<std::uint32_t>(described.at(is_side_file ? "crc32c" : "header_crc32c").integer());
  file.checked_size = is_side_file ? file.size : described.at("header_size").integer();
  return file;
}

std::vector<std::string> StepSummary::state_files() const {
  std::vector<std::string> names;
  bool has_model = false;
  for (const auto& [name, file] : files) {
    if (file.holds == Holds::kModel) has_model = true;
    if (file.holds == Holds::kState && is_rank_file(name) && !contains(name, "/")) names.push_back(name);
  }
  return has_model ? names : std::vector<std::string>();
}

StepSummary summarise_manifest(std::string_view json) {
  check_seal(json);
  const std::size_t end = json.find(kStartOfTensors);
  return summary_from(
      with_version_checked(parse_json(end == std::string::npos ? json : text("{}}}", json.substr(0, end)))));
}

StepSummary read_step_summary(FileSystem& fs, const std::string& folder) {
  const std::string path = join_path(folder, kManifestName);
  return with_context(path, [&] { return summarise_manifest(manifest_text(fs, path)); });
}

Value read_step_manifest(FileSystem& fs, const std::string& folder) {
  const std::string path = join_path(folder, kManifestName);
  return with_context(path, [&] { return parse_manifest(manifest_text(fs, path)); });
}

std::uint32_t crc_of(std::string_view bytes) { return crc(Crc::kCastagnoli, bytes_of(bytes)); }

std::string sealed(const Value& object) {
  std::string json = to_json(object);
  json.pop_back();
  return text("{}{}{}}}\n", json, kSeal, crc_of(json));
}

Value parse_manifest(std::string_view json) {
  if (json.size() > limits::kDocumentBytes) fail("it is over the limit of {}", human_size(limits::kDocumentBytes));
  check_seal(json);
  return with_version_checked(parse_json(json));
}

}  // namespace tensorkeep
