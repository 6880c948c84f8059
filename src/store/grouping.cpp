#include "store/grouping.h"

#include <set>

#include "conventions/training_state.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kSampleBytes = 4096;
constexpr int kSavesNeededAfterChange = 3;
constexpr int kMostSavesNeeded = 1 << 20;
/// One changed element costs the writing of its whole file, so a large model is spread over several.
constexpr std::uint64_t kUnchangedFileBytes = std::uint64_t{256} << 20;
constexpr std::uint64_t kUnchangedFilesAtOnce = 32;
constexpr std::size_t kMostUnchangedFiles = 256;
/// The models beyond these share one file.
constexpr std::size_t kMostModelFiles = 32;

std::string key_of(const std::string& name, const Shape& start) { return name + to_string(start); }

std::string key_of(const Tensor& tensor) {
  return key_of(tensor.whole_name(), tensor.placement ? tensor.placement->start : Shape(tensor.shape.size()));
}

std::string sample_of(const Source& source) {
  const std::uint64_t size = std::min(source.size(), kSampleBytes);
  return hash_of(bytes_of(read_range(source, (source.size() - size) / 2, size)));
}

/// Training state may be deleted, so a tensor is not put there merely because it is not the model's.
Holds kind_of_file_for(const Tensor& tensor) {
  if (tensor.role == Role::kModel) return Holds::kModel;
  if (tensor.role_evidence == Evidence::kStated || contains(tensor.name, kGeneratorsKey)) return Holds::kState;
  // "opt/fc.weight" may be an optical model's, and "ema_optimizer/fc.weight" an average of the weights.
  const bool may_be_weights =
      is_named_like_weight(tensor.name) && !names_optimizer_slot(tensor.name) && !lies_under_optimizer(tensor.name);
  return tensor.role == Role::kOptimizer && !may_be_weights ? Holds::kState : Holds::kOther;
}

/// The tensors that have bytes of their own, by the stem of their file's name: "model", "model-2", "state", "other".
struct Kinds {
  struct Kind {
    Holds holds = Holds::kOther;
    std::string part;
    std::vector<const Tensor*> tensors;
  };

  std::map<std::string, Kind> by_stem;
  std::vector<const Tensor*> all;

  explicit Kinds(const Checkpoint& state) {
    const std::vector<std::size_t> ties = state.ties();
    // Of tied tensors, the one that must last longest decides.
    std::vector<const Tensor*> deciding(ties.size());
    for (std::size_t i = 0; i < ties.size(); ++i) {
      const Tensor*& so_far = deciding[ties[i]];
      const Tensor& tensor = state.tensors[i];
      if (!so_far || kind_of_file_for(*so_far) == Holds::kState ||
          (tensor.role == Role::kModel && so_far->role != Role::kModel))
        so_far = &tensor;
    }
    std::vector<std::string> parts;
    for (std::size_t i = 0; i < ties.size(); ++i) {
      if (ties[i] != i) continue;
      const Holds holds = kind_of_file_for(*deciding[i]);
      std::string stem(name_of(holds));
      std::string part;
      if (holds == Holds::kModel) {
        const std::size_t index = std::ranges::find(parts, deciding[i]->part) - parts.begin();
        if (index == parts.size() && index < kMostModelFiles) parts.push_back(deciding[i]->part);
        if (index < parts.size()) part = parts[index];
        if (index > 0) stem += text("-{}", index + 1);
      }
      by_stem.try_emplace(stem, Kind{holds, part}).first->second.tensors.push_back(&state.tensors[i]);
      all.push_back(&state.tensors[i]);
    }
  }
};

}  // namespace

void Grouping::learn_from(const Value& manifest) {
  std::set<std::string> unchanged_files;
  for (const auto& [name, described] : manifest.at("files").entries()) {
    if (listed_file_from(described).is_unchanged) unchanged_files.insert(name.str());
  }
  const std::string own = rank_file_prefix(rank_);
  for (const Value& tensor : manifest.at("tensors").items()) {
    for (const Value& piece : tensor["pieces"].items()) {
      const std::string& file = piece.at("file").str();
      if (!file.starts_with(own)) continue;
      History& history = histories_[key_of(tensor.at("name").str(), piece.at("start").integers())];
      history.hash = piece["hash"].str_or("");
      if (unchanged_files.contains(file) && !contains(file, "/")) history.file = file;
    }
  }
}

Grouping::Histories Grouping::observe(const std::vector<const Tensor*>& tensors, ContentHashes& hashes) const {
  Histories histories;
  std::vector<SourcePtr> may_be_unchanged;
  std::set<const Tensor*> seen_to_differ;
  for (const Tensor* tensor : tensors) {
    const auto before = histories_.find(key_of(*tensor));
    History& history = histories[key_of(*tensor)];
    if (before != histories_.end()) history = before->second;
    const std::string sample = sample_of(*tensor->source);
    if (history.sample.empty() || history.sample == sample) {
      may_be_unchanged.push_back(tensor->source);
    } else {
      seen_to_differ.insert(tensor);
    }
    history.sample = sample;
  }
  hashes.take(may_be_unchanged);
  for (const Tensor* tensor : tensors) {
    History& history = histories[key_of(*tensor)];
    const std::string hash = hashes.of(tensor->source);
    if (seen_to_differ.contains(tensor) || (!history.hash.empty() && history.hash != hash)) {
      const int needed = history.file.empty() ? history.saves_needed : 4 * history.saves_needed;
      history.saves_needed = std::clamp(needed, kSavesNeededAfterChange, kMostSavesNeeded);
      history.saves_unchanged = 0;
      history.file.clear();
    } else if (!history.hash.empty()) {
      history.saves_unchanged = std::min(history.saves_unchanged + 1, kMostSavesNeeded);
    }
    history.hash = hash;
  }
  return histories;
}

/// A file that has lost a tensor is no longer the same file, so the rest of its tensors are free again.
void Grouping::keep_only_intact_files(Histories& histories) const {
  std::map<std::string, int> lost;
  for (const auto& [key, history] : histories_) ++lost[history.file];
  for (const auto& [key, history] : histories) --lost[history.file];
  for (auto& [key, history] : histories) {
    if (lost[history.file] != 0) history.file.clear();
  }
}

void Grouping::start_files(const std::string& stem, const std::vector<const Tensor*>& tensors,
                           Histories& histories) const {
  const std::string prefix = text("{}{}.", rank_file_prefix(rank_), stem);
  std::set<std::string> taken;
  std::vector<std::pair<History*, std::uint64_t>> ready;
  std::uint64_t total = 0;
  for (const Tensor* tensor : tensors) {
    History& history = histories[key_of(*tensor)];
    // Its role or its part has changed.
    if (!history.file.starts_with(prefix)) history.file.clear();
    if (!history.file.empty()) {
      taken.insert(history.file);
    } else if (history.saves_unchanged >= history.saves_needed) {
      ready.emplace_back(&history, tensor->source->size());
      total += tensor->source->size();
    }
  }
  if (total < kSmallestReusedBytes || taken.size() >= kMostUnchangedFiles) return;
  const std::uint64_t file_bytes = std::max(kUnchangedFileBytes, total / kUnchangedFilesAtOnce);
  std::string file;
  std::uint64_t filled = 0;
  int number = 0;
  for (const auto& [history, size] : ready) {
    if (file.empty() || (filled >= file_bytes && total >= kSmallestReusedBytes)) {
      do {
        file = rank_file_name(rank_, text("{}.unchanged-{}", stem, ++number));
      } while (taken.contains(file));
      filled = 0;
    }
    history->file = file;
    filled += size;
    total -= size;
  }
}

std::map<std::string, TensorGroup> Grouping::group(const Checkpoint& state, ContentHashes& hashes) {
  const Kinds kinds(state);
  Histories histories = observe(kinds.all, hashes);
  keep_only_intact_files(histories);
  std::map<std::string, TensorGroup> groups;
  for (const auto& [stem, kind] : kinds.by_stem) {
    start_files(stem, kind.tensors, histories);
    for (const Tensor* tensor : kind.tensors) {
      const std::string& file = histories[key_of(*tensor)].file;
      const TensorGroup fresh{kind.holds, kind.part, !file.empty()};
      groups.try_emplace(file.empty() ? rank_file_name(rank_, stem) : file, fresh)
          .first->second.tensors.push_back(*tensor);
    }
  }
  // Under any name, a folder is known for a step by its manifest and a rank's file.
  if (groups.empty() && rank_ == 0) groups[rank_file_name(rank_, name_of(Holds::kOther))] = {};
  histories_ = std::move(histories);
  has_seen_a_save_ = true;
  return groups;
}

}  // namespace tensorkeep
