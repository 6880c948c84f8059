#include "saves/survey.h"

#include <cerrno>
#include <map>

#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "formats/claims.h"
#include "formats/format.h"
#include "formats/manifest.h"
#include "io/checksummed.h"
#include "io/partial_outputs.h"
#include "io/paths.h"
#include "saves/assemble.h"
#include "saves/join.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A subfolder past one of these limits is recorded as a whole, and not looked into.
constexpr int kDeepestFolder = 4;
constexpr std::size_t kMostNamesInSubfolder = 10'000;
constexpr std::size_t kMostFilesInSave = 50'000;

bool is_denied(const IoError& error) { return error.code() == EACCES || error.code() == EPERM; }

/// Files that may be a model: one, or all that a format claims. Names are paths within the save.
struct Candidate {
  Claim claim;
  /// Its place among the names that loaders look for.
  std::optional<std::size_t> preference;
  bool is_claimed = false;
};

class Surveyor {
 public:
  Surveyor(FileSystem& fs, const std::string& folder, std::set<std::string> skipped)
      : fs_(fs), save_{.path = folder, .folder = folder, .is_folder = true}, skipped_(std::move(skipped)) {}

  Save survey() {
    visit_folder("", fs_.list(save_.folder), 0);
    if (is_run_step_) take_facts_from_manifest();
    for (auto& [name, file] : files_) save_.files.push_back(std::move(file));
    assemble_parts(fs_, save_);
    return std::move(save_);
  }

 private:
  void visit_folder(const std::string& folder, std::vector<std::string> names, int depth) {
    if (depth == 0) std::erase_if(names, [&](const std::string& name) { return skipped_.contains(name); });
    // What we are writing at this moment is no part of the save, and may be gone before it is read.
    std::erase_if(names, is_temporary_name);
    std::vector<Candidate> candidates;
    std::set<std::string> claimed;
    for (Claim& claim : find_claims(fs_, save_.path_of(folder), names)) {
      const auto preference = main_file_preference(claim.main);
      claimed.insert(std::string(split(claim.main, '/')[0]));
      claim.main = join_path(folder, claim.main);
      for (std::string& other : claim.others) {
        claimed.insert(std::string(split(other, '/')[0]));
        other = join_path(folder, other);
      }
      candidates.push_back({std::move(claim), preference, true});
    }
    std::vector<std::string> subfolders;
    for (const std::string& name : names) {
      const std::string path = join_path(folder, name);
      const auto info = claimed.contains(name) ? std::nullopt : fs_.stat(save_.path_of(path));
      if (!info) continue;
      if (info->is_directory) {
        subfolders.push_back(path);
      } else if (!file_by_name(path)) {
        candidates.push_back({{.main = path}, main_file_preference(name)});
      }
    }
    std::ranges::stable_sort(candidates, {}, order_of);
    for (const Candidate& candidate : candidates) {
      if (!files_.contains(candidate.claim.main)) decide(candidate, folder);
    }
    for (const std::string& subfolder : subfolders) visit_subfolder(subfolder, depth + 1);
  }

  void take_facts_from_manifest() {
    StepSummary summary;
    try {
      summary = read_step_summary(fs_, save_.folder);
    } catch (const IoError& error) {
      if (error.code() != ENOENT) throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): opening the part says what is wrong.
    }
    const Reason listed{Evidence::kStated, "the step's manifest lists it"};
    for (const auto& [name, file] : summary.files) {
      if (file.holds == Holds::kSideFile) {
        files_[name] = {.name = name, .kind = FileKind::kSide, .reason = listed, .size = file.size};
        files_[name].checksum = file.checksum;
      } else if (file.holds == Holds::kState && files_.contains(name)) {
        files_[name].kind = FileKind::kState;
      }
    }
    if (const auto marker = files_.find(std::string(kStateRemovedMarker)); marker != files_.end()) {
      marker->second.kind = FileKind::kState;
      marker->second.reason = {Evidence::kStated, "it says that the step has kept only its model"};
      marker->second.read_through = kManifestName;
    }
  }

  /// Whatever may own other files comes before them.
  static std::size_t order_of(const Candidate& candidate) {
    constexpr std::size_t kAfterMainFiles = 1000;
    if (candidate.claim.is_run_step) return 0;
    if (candidate.preference) return 1 + *candidate.preference;
    const std::string name = base_name(candidate.claim.main);
    const bool may_own_others = candidate.is_claimed || may_be_manifest(name) || is_export(name);
    return may_own_others ? kAfterMainFiles : kAfterMainFiles + 1;
  }

  void visit_subfolder(const std::string& folder, int depth) {
    const std::string name = base_name(folder);
    if (name == "tensorkeep-journal" || name == ".tensorkeep") save_.inner_run = folder;
    // "runs/" may hold logs or trainings, and "checkpoint/" is where Lightning has DeepSpeed save.
    if (names_training_record(name) && !holds_saves(folder))
      return record(folder, FileKind::kState, {.text = "it is named as a log"});
    if (name.starts_with('.')) return record(folder, FileKind::kUnknown, {.text = "it is hidden"});
    std::vector<std::string> names;
    try {
      names = fs_.list(save_.path_of(folder));
    } catch (const IoError& error) {
      if (!is_denied(error)) throw;
      return record(folder, FileKind::kUnknown, {.text = "it may not be read"});
    }
    if (depth > kDeepestFolder || names.size() > kMostNamesInSubfolder || files_.size() > kMostFilesInSave)
      return record(folder, FileKind::kUnknown, {.text = "it is too large or too deep to look into"});
    visit_folder(folder, std::move(names), depth);
  }

  bool holds_saves(const std::string& folder) const {
    const std::string name = base_name(folder);
    if (name != "checkpoint" && name != "runs" && name != "logs" && name != "latest") return false;
    return may_hold_weights(fs_, save_.path_of(folder));
  }

  /// Files a name that settles the matter. Returns false for one that may be weights.
  bool file_by_name(const std::string& path) {
    const std::string name = base_name(path);
    if (name.starts_with('.')) {
      record(path, FileKind::kUnknown, {.text = "it is hidden"});
    } else if (names_training_record(name)) {
      record(path, FileKind::kState, {.text = "it is named as a record of the training"});
    } else if (names_side_file(name) && !may_be_manifest(name)) {
      record(path, FileKind::kSide, {.text = "it is named as a side file"});
    } else if (!may_be_weights(name)) {
      record(path, FileKind::kUnknown, {.text = "nothing says what it is"});
    } else {
      return false;
    }
    return true;
  }

  static bool may_be_weights(const std::string& name) {
    return has_checkpoint_extension(name) || may_be_manifest(name) || is_export(name) || name.ends_with(".index") ||
           names_training_state(name);
  }

  /// The part that the loader of this subfolder takes, if there is one so far.
  const Part* main_part_in(const std::string& folder) const {
    const auto found = main_parts_.find(folder);
    return found == main_parts_.end() ? nullptr : &save_.parts[found->second];
  }

  /// "model" and "model_1" at the top; "unet" and "unet/extra" below.
  static std::string part_name_for(const std::string& file, const std::string& folder) {
    std::string name = model_name_of(file);
    if (folder.empty()) return name;
    return name == "model" || main_file_preference(base_name(file)) ? folder : join_path(folder, name);
  }

  void decide(const Candidate& candidate, const std::string& folder) {
    const Claim& claim = candidate.claim;
    const std::string name = base_name(claim.main);
    const Part* main = main_part_in(folder);
    const Part* top = main_part_in("");
    const auto components = split(claim.main, '/');
    if (is_run_step_) {
      // Weights that were put into a step are not the step's, and must not be copied along as a side file would be.
      const bool is_weights = candidate.is_claimed || candidate.preference || is_surely_checkpoint(name);
      return record(claim, is_weights ? FileKind::kModel : FileKind::kUnknown,
                    {Evidence::kStated, "the step's manifest lacks it"});
    }
    if (holds_master_weights(name))
      return record(claim, FileKind::kState, {.text = "it is DeepSpeed's optimizer, with the float32 weights"});
    if (claim.is_state) return record(claim, FileKind::kState, claim.reason);
    if (std::ranges::any_of(components, names_training_state) && !is_optimizer_with_model(claim, folder))
      return record(claim, FileKind::kState, {.text = "it is named as training state"});
    if (top && std::ranges::any_of(components, names_copy_for_resuming))
      return record(claim, FileKind::kState, {.text = "it is the copy of the weights that a resume reads"});
    if (main && (is_array_data(name) || may_be_manifest(name)))
      return record(claim, FileKind::kSide, {.text = "it is named as data, and lies beside a model"});
    const bool is_copy = (top && (is_export(name) || as_rank_file(name))) ||
                         (main && (is_export(name) || model_name_of(name) == model_name_of(main->file)));
    if (is_copy) return record(claim, FileKind::kModel, {.text = "it is named as the model in another form"});
    add_if_model(candidate, folder);
  }

  /// Until Flax 0.11, nnx's optimizer held its model.
  bool is_optimizer_with_model(const Claim& claim, const std::string& folder) const {
    if (!claim.may_be_state || base_name(folder) != "optimizer") return false;
    try {
      return !read_file(fs_, save_.path_of(claim.main)).tree["model"].is_null();
    } catch (const IoError&) {
      throw;
    } catch (const Error&) {
      return false;
    }
  }

  void add_if_model(const Candidate& candidate, const std::string& folder) {
    const Claim& claim = candidate.claim;
    const std::string name = base_name(claim.main);
    Part part{.name = part_name_for(claim.main, folder),
              .file = claim.main,
              .subfolder = folder,
              .reason = {.text = "it is named like weights"},
              .refusal = claim.refusal,
              .lack = claim.lack};
    const bool opens = claim.refusal.empty() && claim.lack.empty();
    if (claim.may_be_state && !opens) part.name = folder.empty() ? "model" : folder;
    const bool is_surely_model = candidate.is_claimed ? !claim.may_be_state || !opens || folder.empty()
                                                      : candidate.preference && !may_be_manifest(name);
    if (candidate.preference) part.reason.text = "loaders look for that name";
    if (candidate.is_claimed) part.reason = claim.reason;
    // Pieces are told from whole models once all of them are known.
    const auto piece = as_piece(claim.main);
    if (!is_surely_model && !(piece && piece->is_certain)) {
      try {
        std::optional<Checkpoint> headers = read_file_if_known(fs_, save_.path_of(claim.main));
        if (!headers && !is_export(name))
          return record(claim, FileKind::kUnknown, {Evidence::kChecked, "it is in no format of checkpoints"});
        if (!headers) return record(claim, FileKind::kModel, {.text = "it is named as a model that we do not read"});
        if (!holds_weights(*headers) && !is_export(name) && !may_be_manifest(name))
          return record(claim, FileKind::kState, {Evidence::kChecked, "it holds no weights"});
        part.reason = {Evidence::kChecked, "it holds weights"};
        part.headers = std::make_shared<const Checkpoint>(*std::move(headers));
      } catch (const IoError& error) {
        if (error.code() != ENOENT) throw;
      } catch (const DamagedError&) {  // NOLINT(bugprone-empty-catch): opening the part says what is wrong.
      } catch (const Error&) {
        if (!is_surely_checkpoint(name) && !may_be_manifest(name))
          return record(claim, FileKind::kUnknown, {Evidence::kChecked, "it is nothing that we read"});
      }
    }
    add_part(std::move(part), candidate, folder);
  }

  void add_part(Part part, const Candidate& candidate, const std::string& folder) {
    if (save_.find_part(part.name)) part.name = part.file;
    Claim claim = candidate.claim;
    // A manifest or a graph knows its own files.
    const std::string top = join_path(save_.folder, "x");
    for (const std::string& file : part.headers ? part.headers->files : std::vector<std::string>()) {
      const std::string name = file.substr(top.size() - 1);
      if (name != claim.main) claim.others.push_back(name);
    }
    record(claim, FileKind::kModel, part.reason, part.name);
    const bool is_loaders_choice = candidate.preference || claim.is_run_step;
    if (is_loaders_choice && main_parts_.emplace(folder, save_.parts.size()).second) part.is_main = folder.empty();
    if (claim.is_run_step && folder.empty()) is_run_step_ = true;
    save_.parts.push_back(std::move(part));
  }

  void record(const std::string& name, FileKind kind, const Reason& reason, const std::string& part = "",
              const std::string& read_through = "") {
    const FileInfo info = fs_.stat(save_.path_of(name)).value_or(FileInfo());
    files_[name] = {name, kind, reason, part, info.is_directory ? 0 : info.size, read_through, info.is_directory};
  }

  void record(const Claim& claim, FileKind kind, const Reason& reason, const std::string& part = "") {
    record(claim.main, kind, reason, part);
    if (kind == FileKind::kState) files_[claim.main].lack = claim.lack;
    for (const std::string& other : claim.others) record(other, kind, reason, part, claim.main);
  }

  FileSystem& fs_;
  Save save_;
  std::set<std::string> skipped_;
  std::map<std::string, SaveFile> files_;
  /// By subfolder, an index into the parts.
  std::map<std::string, std::size_t> main_parts_;
  bool is_run_step_ = false;
};

/// The files of a checkpoint that is no folder are known only once it is open.
Save survey_file(FileSystem& fs, const std::string& path, const std::vector<std::string>& companions) {
  const auto main = main_file_of(fs, path);
  if (!main) throw IoError(text("{}: there is no such file, folder or TensorFlow prefix", path), ENOENT);
  Save save{.path = path, .folder = folder_of(path)};
  const std::string name = main->substr(path.size() - base_name(path).size());
  Part part{.name = model_name_of(name), .file = name, .reason = {Evidence::kStated, "it was named"}, .is_main = true};
  const auto add = [&](const std::string& file, FileKind kind, const Reason& reason) -> SaveFile& {
    const std::uint64_t size = fs.stat(save.path_of(file)).value_or(FileInfo()).size;
    return save.files.emplace_back(SaveFile{file, kind, reason, kind == FileKind::kModel ? part.name : "", size});
  };
  add(name, FileKind::kModel, part.reason);
  const auto piece = as_piece(name);
  std::size_t pieces = 1;
  for (const std::string& companion : companions) {
    if (companion == name) continue;
    const auto other_piece = as_piece(companion);
    if (piece && other_piece && piece->whole == other_piece->whole) {
      add(companion, FileKind::kModel, {.text = "it is named as one of several pieces"});
      ++pieces;
    } else if (names_optimizer_or_scheduler(companion) && !names_optimizer_or_scheduler(name)) {
      add(companion, FileKind::kState, {.text = "it is named as training state, with this save's number"});
    } else {
      add(companion, FileKind::kModel, {Evidence::kStated, text("{} needs it", name)}).read_through = name;
    }
  }
  if (pieces > 1) part.refusal = refusal_of_pieces(pieces, name);
  save.parts.push_back(std::move(part));
  if (pieces > 1) join_pieces_by_content(fs, save);
  return save;
}

}  // namespace

bool holds_weights(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors, [](const Tensor& tensor) {
    return tensor.role == Role::kModel && !is_text(tensor.dtype) && (!is_integer(tensor.dtype) || tensor.encoded);
  });
}

double time_of_weights(FileSystem& fs, const std::string& folder) {
  const std::vector<std::string> names = fs.list(folder);
  double of_state = 0;
  double of_weights = 0;
  for (const std::string& name : names) {
    const bool holds_tensors = main_file_preference(name) || has_checkpoint_extension(name);
    const auto info = holds_tensors ? fs.stat(join_path(folder, name)) : std::nullopt;
    if (!info || info->is_directory || info->is_link) continue;
    double& latest = names_training_state(name) ? of_state : of_weights;
    latest = std::max(latest, info->modified);
  }
  // A frozen model may be copied in with its old time, and an export added later. The optimizer is neither.
  if (of_state > 0) return of_state;
  if (of_weights > 0) return of_weights;
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    const auto info = contains(name, ".") ? std::nullopt : fs.stat(path);
    if (info && info->is_directory && !info->is_link) of_weights = std::max(of_weights, time_of_weights(fs, path));
  }
  return of_weights;
}

Save survey(FileSystem& fs, const std::string& path, const std::vector<std::string>& companions) {
  if (fs.is_directory(path)) return Surveyor(fs, path, {}).survey();
  return survey_file(fs, path, companions);
}

Save survey_beside_run(FileSystem& fs, const std::string& folder, const std::set<std::string>& saves) {
  Save save = Surveyor(fs, folder, saves).survey();
  // "best.pt" and "final/" belong to the run.
  std::erase_if(save.parts,
                [](const Part& part) { return !part.is_main && part.reason.evidence != Evidence::kStated; });
  if (std::ranges::none_of(save.files, lists_modules, &SaveFile::name))
    std::erase_if(save.parts, [](const Part& part) { return !part.is_main; });
  std::erase_if(save.files, [&](const SaveFile& file) {
    return file.part.empty() ? file.kind == FileKind::kState : !save.find_part(file.part);
  });
  save.inner_run.clear();
  return save;
}

SourcePtr open_side_file(FileSystem& fs, const std::string& path, const SaveFile& file) {
  if (!file.checksum)
    return deferred_source(fs.stat(path).value_or(FileInfo()).size, [&fs, path] { return fs.open(path); });
  const auto info = fs.stat(path);
  if (!info) damaged("{}: the step's manifest lists it, but it is missing", path);
  if (info->size != file.size) damaged("{}: it has {} bytes, but was saved with {}", path, info->size, file.size);
  const SourcePtr content = deferred_source(file.size, [&fs, path] { return fs.open(path); });
  return labelled(checksummed(content, Crc::kCastagnoli, file.checksum), path);
}

bool may_hold_weights(FileSystem& fs, const std::string& folder) {
  const auto suggests_weights = [](const std::string& name) {
    const bool is_tensors = has_checkpoint_extension(name) || name.ends_with(".index") || name.ends_with(".distcp");
    return marks_save(name) || main_file_preference(name) || (is_tensors && !names_training_state(name));
  };
  try {
    const std::vector<std::string> names = fs.list(folder);
    return std::ranges::any_of(names, suggests_weights) || std::ranges::any_of(names, [&](const std::string& name) {
             return !contains(name, ".") && std::ranges::any_of(fs.list(join_path(folder, name)), suggests_weights);
           });
  } catch (const IoError& error) {
    if (!is_denied(error)) throw;
    // Whoever opens it gets the error.
    return true;
  }
}

}  // namespace tensorkeep
