#include "trainers/run_folder.h"

#include <set>

#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "core/pattern.h"
#include "formats/claims.h"
#include "io/paths.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"
#include "trainers/companions.h"

namespace tensorkeep {
namespace {

class NameSorter {
 public:
  explicit NameSorter(RunFolder& folder)
      : folder_(folder),
        named_by_user_(!folder.options.pattern.empty()),
        names_(folder.names.begin(), folder.names.end()) {}

  void sort() {
    take_out_claimed();
    if (named_by_user_) {
      const Pattern wanted(folder_.options.pattern);
      std::erase_if(
          names_, [&](const std::string& name) { return !wanted.match(name) && !names_optimizer_or_scheduler(name); });
    }
    take_out_pieces();
    is_one_save_ = !named_by_user_ && std::ranges::any_of(folder_.names, marks_save);
    for (const std::string& name : names_) consider(name);
    if (folder_.series.empty()) take_back_models_named_as_state();
  }

 private:
  /// In "resnet_optim-sgd_epoch3.pt" the word names a setting.
  void take_back_models_named_as_state() {
    for (const auto& [series, names] : SeriesMap(folder_.state_series)) {
      if (is_one_save_ || !time_word_of(names)) continue;
      if (!hold_weights(folder_.fs, entries_of(names, folder_.path)).value_or(false)) continue;
      folder_.state_series.erase(series);
      for (const NumberedName& one : names) {
        if (const auto info = folder_.fs.stat(join_path(folder_.path, one.name))) add(one.name, *info);
      }
    }
  }

  void take_out_claimed() {
    for (Claim& claim : find_claims(folder_.fs, folder_.path, folder_.names)) {
      for (const std::string& other : claim.others) names_.erase(other);
      // TensorFlow's prefixes are listed by its own trainer.
      if (!claim.main.ends_with(".json") && !has_checkpoint_extension(claim.main)) names_.erase(claim.main);
      if (!claim.lack.empty()) folder_.lacks[claim.main] = claim.lack;
      folder_.companions[claim.main] = std::move(claim.others);
    }
  }

  /// "step100_rank0.pt" stands for "step100_rank1.pt" too. Pieces with no other number are one model, and no run.
  void take_out_pieces() {
    std::map<std::string, std::pair<std::vector<PieceName>, std::vector<std::string>>> groups;
    for (const std::string& name : names_) {
      const auto piece = as_piece(name);
      if (!piece) continue;
      groups[piece->whole].first.push_back(*piece);
      groups[piece->whole].second.push_back(name);
    }
    for (const auto& [whole, group] : groups) {
      const auto& [pieces, names] = group;
      if (!are_pieces(pieces)) continue;
      // A folder for each rank may hold a whole run.
      const bool are_files = has_checkpoint_extension(whole);
      if (!are_files && !pieces[0].is_certain) continue;
      for (const std::string& name : names) names_.erase(name);
      if (NumberedName(whole).numbers.empty()) continue;
      names_.insert(names[0]);
      folder_.companions[names[0]].assign(names.begin() + 1, names.end());
      const std::int64_t highest = std::ranges::max(pieces, {}, &PieceName::index).index;
      if (contains(names[0], "rank") && highest > std::ssize(pieces) - (pieces[0].index == 0 ? 1 : 0))
        folder_.lacks[names[0]] = "one of its ranks' files is missing";
    }
  }

  void consider(const std::string& name) {
    if (is_partial_name(name) || name.ends_with("-unfinished")) return;
    const bool is_named_as_weights = has_checkpoint_extension(name) || folder_.companions.contains(name);
    if (is_named_as_weights && names_optimizer_or_scheduler(name) && !is_wanted_by_user(name)) {
      NumberedName numbered(name);
      folder_.state_series[numbered.series].push_back(std::move(numbered));
      return;
    }
    if (!is_wanted_by_user(name)) {
      if (named_by_user_ || names_training_state(name) || is_average(name) || main_file_preference(name)) return;
      if (!is_named_as_weights && !may_name_save_folder(name) && !is_alias(name)) return;
    }
    const auto info = folder_.fs.stat(join_path(folder_.path, name));
    if (!info) return;
    if (!is_named_as_weights && !info->is_directory && !may_name_save_file(name) && !named_by_user_) return;
    // Beside a marker, "model_1.safetensors" and "global_step10" are parts of this one save.
    if (is_one_save_ && (!plain_save_number(name) || names_copy_for_resuming(name))) return;
    if (info->is_directory && add_saves_named_with_slash(name)) return;
    add(name, *info);
  }

  bool is_wanted_by_user(const std::string& name) const {
    return named_by_user_ && (!names_optimizer_or_scheduler(name) || Pattern(folder_.options.pattern).match(name));
  }

  /// With a metric such as "val/loss" in the template, a save's name is "epoch=1-val/loss=0.20.ckpt".
  bool add_saves_named_with_slash(const std::string& name) {
    if (!contains(name, "=") || has_checkpoint_extension(name)) return false;
    const std::vector<std::string> inner = folder_.fs.list(join_path(folder_.path, name));
    if (!std::ranges::all_of(inner, [](const std::string& rest) { return contains(rest, "="); })) return false;
    for (const std::string& rest : inner) {
      const std::string whole = join_path(name, rest);
      const auto info = folder_.fs.stat(join_path(folder_.path, whole));
      if (!info || is_partial_name(rest) || (info->is_directory && add_saves_named_with_slash(whole))) continue;
      if (has_checkpoint_extension(whole)) add(whole, *info);
    }
    return true;
  }

  void add(const std::string& name, const FileInfo& info) {
    NumberedName numbered(name);
    folder_.infos.emplace(name, info);
    const bool is_unnumbered = numbered.numbers.empty() && (numbered.variant.empty() || info.is_link);
    if (!is_unnumbered && (!is_alias(name) || named_by_user_)) {
      folder_.series[numbered.series].push_back(std::move(numbered));
      return;
    }
    // A link is one more name of a save that is listed anyway.
    if (info.is_link) return;
    if (info.is_directory && is_alias(name) && !may_hold_weights(folder_.fs, join_path(folder_.path, name))) return;
    if (is_alias(name)) folder_.aliases.push_back(name);
    if (!numbered.numbers.empty()) folder_.numbered_aliases[numbered.series].push_back(std::move(numbered));
  }

  RunFolder& folder_;
  bool named_by_user_;
  bool is_one_save_ = false;
  std::set<std::string> names_;
};

}  // namespace

RunFolder::RunFolder(FileSystem& file_system, std::string folder, const RunOptions& run_options)
    : fs(file_system), path(std::move(folder)), options(run_options), names(fs.list(path)) {
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.') && name != ".metadata"; });
  NameSorter(*this).sort();
}

bool RunFolder::has(std::string_view name) const { return std::ranges::binary_search(names, name); }

bool RunFolder::any_save_has(const std::string& series_name, std::string_view file) const {
  const auto found = series.find(series_name);
  if (found == series.end()) return false;
  return std::ranges::any_of(found->second, [&](const NumberedName& save) {
    return infos.at(save.name).is_directory && fs.exists(join_path(join_path(path, save.name), file));
  });
}

}  // namespace tensorkeep
