#include "conventions/metrics.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/facts/ranking.h"
#include "trainers/layouts.h"
#include "trainers/logs/log.h"
#include "trainers/numbered_name.h"
#include "trainers/state_file.h"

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

/// The first generation's scores may be accuracies or losses. The checkpoint with the lowest loss can tell which.
void infer_direction(Listing& listing) {
  const std::string metric(kUnnamedMetric);
  const auto order = Ranking{metric, Mode::kMin}.order(listing.entries);
  const Entry* best = listing.find(listing.named_best);
  if (order.size() < 3 || !best || !best->metrics.contains(metric)) return;
  const double low = listing.entries[order.front()].metrics[metric];
  const double high = listing.entries[order.back()].metrics[metric];
  const double score = best->metrics.at(metric);
  // The latest proves nothing: after a restart, Athena calls its next save the best.
  if (low == high || (score != low && score != high) || best == &listing.entries.back()) return;
  listing.metric = metric;
  listing.mode = score == low ? Mode::kMin : Mode::kMax;
}

}  // namespace

void add_athena_scores(FileSystem& fs, Listing& listing) {
  const auto file = [&](std::initializer_list<const char*> names) -> std::optional<std::string> {
    for (const char* name : names) {
      if (fs.is_file(join_path(listing.folder, name))) return join_path(listing.folder, name);
    }
    return std::nullopt;
  };
  const auto best = file({"best_loss_dev", "best_loss", "best_loss_train"});
  const auto table = file({"n_best_dev.new", "n_best_dev", "n_best.new", "n_best", "n_best_train.new", "n_best_train"});
  if (!best && !table) return;
  listing.trainer = kAthena;
  if (table) read_n_best(fs, *table, {std::string(kUnnamedMetric)}, listing);
  if (!best) return;
  if (const auto state = StateFile::read(fs, *best)) {
    listing.named_best = stored_name(state->items.back().path);
  } else if (const auto words = fields_of(trim(fs.read(*best))); !words.empty()) {
    listing.named_best = stored_name(words[0]);
    if (!table) read_n_best(fs, *best, {"loss"}, listing);
  }
  infer_direction(listing);
}

}  // namespace tensorkeep
