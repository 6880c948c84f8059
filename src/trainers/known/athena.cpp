#include <array>
#include <cmath>
#include <numeric>

#include "conventions/metrics.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/known/state_file.h"
#include "trainers/known/tensorflow.h"
#include "trainers/logs/log.h"

namespace tensorkeep {
namespace {

/// Commas separate only where nothing else does: in "ckpt-3;0,25" the comma is the decimal mark.
std::vector<std::string> fields_of(std::string_view line) {
  static const Pattern kCommaAfterName(R"(\s*[^\s;]+,)");
  const std::string spaced = replace_all(replace_all(line, ";", " "), ",", kCommaAfterName.match(line) ? " " : ".");
  const std::vector<std::string_view> words = words_of(spaced);
  return {words.begin(), words.end()};
}

/// Rows of a checkpoint's name and its scores. The second generation has a header; the first has one unnamed column.
void read_n_best(FileSystem& fs, const std::string& path, std::vector<std::string> columns, Listing& listing) {
  int number = 0;
  for (const std::string& line : read_whole_lines(fs, path, listing.notes)) {
    ++number;
    const std::vector<std::string> words = fields_of(line);
    if (words.empty()) continue;
    if (lower(words[0]) == "index") {
      columns.assign(words.begin() + 1, words.end());
      continue;
    }
    // The file is rewritten in place, so its last line may be cut short.
    if (words.size() <= std::max<std::size_t>(columns.size(), 1)) continue;
    const std::string name = stored_name(words[0]);
    Entry* entry = listing.find(name);
    if (!entry && parse_double(words[1])) {
      Entry gone = entries_of({NumberedName(name)}, listing.folder)[0];
      gone.state = State::kRemoved;
      const auto place =
          std::ranges::find_if(listing.entries, [&](const Entry& other) { return other.step > gone.step; });
      entry = &*listing.entries.insert(place, std::move(gone));
    }
    for (std::size_t i = 0; entry && i < columns.size(); ++i) {
      const auto score = parse_double(words[i + 1]);
      if (!score) fail("{}: line {}: {} is not a number", path, number, quote(words[i + 1]));
      entry->metrics[columns[i]] = *score;
    }
  }
}

/// The first generation's one column is its model's metric: an accuracy for recognisers, which is at most 1, and a
/// loss for language models and voices. Athena itself takes the highest of either.
std::optional<Mode> direction_of_column(const Listing& listing) {
  const std::string column(kUnnamedMetric);
  std::vector<double> scores;
  std::optional<double> at_lowest_loss;
  for (const Entry& entry : listing.entries) {
    const auto score = entry.metrics.find(column);
    if (score == entry.metrics.end() || !std::isfinite(score->second)) continue;
    scores.push_back(score->second);
    // The latest proves nothing: after a restart, Athena calls its next save the best.
    if (entry.name == listing.named_best && &entry != &listing.entries.back()) at_lowest_loss = score->second;
  }
  if (scores.size() < 2) return std::nullopt;
  const auto [low, high] = std::ranges::minmax(scores);
  if (low == high) return std::nullopt;
  // Among accuracies that are all much the same, the lowest may well be that of the lowest loss.
  const bool has_fallen = low < 0.9 * scores.front();
  if (at_lowest_loss == low && (high > 1 || has_fallen)) return Mode::kMin;
  if (at_lowest_loss == low) return std::nullopt;
  if (at_lowest_loss == high) return Mode::kMax;

  // Otherwise the training shows it, by having moved from one end of the range to the other.
  const double middle = std::midpoint(low, high);
  const double trained = at_lowest_loss.value_or(scores.back());
  if (scores.front() < middle && trained > middle && high <= 1) return Mode::kMax;
  // An accuracy that collapses falls too, but Athena would not then find its loss the lowest.
  const bool may_be_collapse = high <= 1 && listing.named_best != listing.entries.back().name;
  if (scores.front() > middle && trained < middle && !may_be_collapse) return Mode::kMin;
  return std::nullopt;
}

void name_column(Listing& listing) {
  listing.mode = direction_of_column(listing);
  if (!listing.mode) return;
  listing.metric = listing.mode == Mode::kMax ? "dev_accuracy" : "dev_loss";
  listing.metric_is_unnamed = true;
  for (Entry& entry : listing.entries) {
    if (const auto score = entry.metrics.extract(std::string(kUnnamedMetric)))
      entry.metrics[listing.metric] = score.mapped();
  }
}

/// "best_loss" is a state file in the first generation, and a row of a table in the second.
void read_best_loss(FileSystem& fs, const std::string& path, bool has_table, Listing& listing) {
  if (const auto state = StateFile::read(fs, path)) {
    listing.named_best = stored_name(state->items.back().path);
  } else if (const auto words = fields_of(trim(fs.read(path))); !words.empty()) {
    listing.named_best = stored_name(words[0]);
    if (!has_table) read_n_best(fs, path, {"loss"}, listing);
  }
  if (Entry* entry = listing.find(listing.named_best)) entry->spared = "Athena's best";
}

constexpr std::array kBestFiles = {"best_loss_dev", "best_loss", "best_loss_train"};
constexpr std::array kScoreFiles = {"n_best_dev.new", "n_best_dev",       "n_best.new",
                                    "n_best",         "n_best_train.new", "n_best_train"};

std::optional<std::string> first_present(FileSystem& fs, const std::string& folder,
                                         std::span<const char* const> names) {
  for (const char* name : names) {
    if (fs.is_file(join_path(folder, name))) return join_path(folder, name);
  }
  return std::nullopt;
}

/// TensorFlow's checkpoints, numbered by save, with their scores in "n_best" and the best one's name in "best_loss".
class Athena final : public TensorFlowTrainer {
 public:
  std::string_view name() const override { return "Athena"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const auto is_there = [&](const char* file) { return folder.has(file); };
    const bool has_records = std::ranges::any_of(kBestFiles, is_there) || std::ranges::any_of(kScoreFiles, is_there);
    if (!has_records || !TensorFlowTrainer::recognise(folder)) return std::nullopt;
    return Reason{Evidence::kStated, "it has n_best or best_loss beside TensorFlow's checkpoints"};
  }

  void read_records(FileSystem& fs, Listing& listing) const override {
    TensorFlowTrainer::read_records(fs, listing);
    const auto table = first_present(fs, listing.folder, kScoreFiles);
    const auto best = first_present(fs, listing.folder, kBestFiles);
    if (table) read_n_best(fs, *table, {std::string(kUnnamedMetric)}, listing);
    if (best) read_best_loss(fs, *best, table.has_value(), listing);
    name_column(listing);
  }
};

}  // namespace

const Trainer& athena_trainer() {
  static const Athena kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
