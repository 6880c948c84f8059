#include "tensorkeep/runs/choose.h"

#include <cctype>
#include <cmath>
#include <set>

#include "tensorkeep/core/pattern.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/paths.h"
#include "tensorkeep/runs/trainers/trainers.h"

namespace tensorkeep {
namespace {

/// Lower-case words joined by "_": "CTCAccuracy" and "eval/WER" become "ctc_accuracy" and "eval_wer".
std::string in_words(std::string_view name) {
  const auto is = [&](std::size_t at, int (*test)(int)) {
    return at < name.size() && test(static_cast<unsigned char>(name[at]));
  };
  std::string words;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const bool part_of_word = is(i, std::isalnum) || static_cast<unsigned char>(name[i]) >= 0x80;
    const bool new_word =
        !part_of_word || (i > 0 && is(i, std::isupper) &&
                          (is(i - 1, std::islower) || (is(i - 1, std::isupper) && is(i + 1, std::islower))));
    if (new_word && !words.empty() && words.back() != '_') words += '_';
    if (part_of_word) words += name[i];
  }
  if (words.ends_with('_')) words.pop_back();
  return lower(words);
}

std::string letters_of(std::string_view name) { return replace_all(in_words(name), "_", ""); }

bool is_held_out(const std::string& metric) {
  static const Pattern kHeldOut(R"((^|_)(val|valid|validation|dev|eval|test)(_|$))");
  return kHeldOut.search(in_words(metric)).has_value();
}

bool is_validation(const std::string& metric) {
  static const Pattern kTest(R"((^|_)test(_|$))");
  return is_held_out(metric) && !kTest.search(in_words(metric));
}

std::set<std::string> all_metrics(const Listing& listing) {
  std::set<std::string> names;
  for (const auto& entry : listing.unmatched) names.insert(entry.first);
  for (const Entry& entry : listing.entries) {
    for (const auto& score : entry.metrics) names.insert(score.first);
  }
  return names;
}

std::string find_metric(const Listing& listing, const std::set<std::string>& names, const std::string& wanted) {
  if (names.contains(wanted)) return wanted;
  const auto only = [&](const auto& fits) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), fits);
    return found.size() == 1 ? found[0] : "";
  };
  std::string found = only([&](const std::string& name) { return letters_of(name) == letters_of(wanted); });
  if (found.empty())
    found = only(
        [&](const std::string& name) { return is_held_out(name) && in_words(name).ends_with("_" + in_words(wanted)); });
  // A score with no name is whatever the user says that it is.
  if (found.empty() && names.size() == 1 && names.contains(std::string(kUnnamedMetric))) found = kUnnamedMetric;
  if (found.empty())
    fail("{}: there is no metric {}\n  hint: it has {}", listing.folder, quote(wanted),
         some_of({names.begin(), names.end()}, 12));
  return found;
}

std::string default_metric(const Listing& listing, const std::set<std::string>& names) {
  if (!listing.metric.empty()) return find_metric(listing, names, listing.metric);
  std::vector<std::string> candidates = quality_metrics(listing);
  for (const auto fits : {is_held_out, is_validation}) {
    if (std::ranges::count_if(candidates, fits) == 1) return *std::ranges::find_if(candidates, fits);
  }
  if (candidates.size() == 1) return candidates[0];
  if (candidates.empty()) candidates.assign(names.begin(), names.end());
  fail("{}: it is not clear which metric makes a checkpoint best\n  hint: give --metric one of {}", listing.folder,
       some_of(candidates, 12));
}

void note_passed_over(const Entry& entry, const Context& context) {
  if (entry.state == State::kIncomplete)
    context.note(text("passed over {}, which is incomplete: {}", entry.name, split(entry.problem, '\n')[0]));
}

/// Whether the question is one that only `named_best` answers.
bool asks_for_named_best(const Listing& listing, const Criterion& criterion) {
  if (listing.named_best.empty() || criterion.mode == Mode::kMax) return false;
  const std::set<std::string> names = all_metrics(listing);
  if (names.empty()) return criterion.metric.empty() || lower(criterion.metric) == "loss";
  return lower(criterion.metric) == "loss" && !names.contains("loss") && listing.mode != Mode::kMin;
}

bool has_save(const std::vector<Entry>& chosen, const Entry& entry) {
  return std::ranges::find(chosen, entry.step, &Entry::step) != chosen.end();
}

/// Whether the run's scores say which of its checkpoints is best.
bool scores_decide(const Listing& listing) {
  try {
    resolve(listing, {});
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// The trainer's "best.pt", if it is whole. It joins the entries if it had no place among them.
std::optional<Entry> take_best_copy(Listing& listing, FileSystem& fs) {
  if (Entry* entry = listing.find(listing.best_copy)) return check(fs, *entry) ? std::optional(*entry) : std::nullopt;
  Entry copy{.name = listing.best_copy, .path = join_path(listing.folder, listing.best_copy), .step_is_place = true};
  if (!check(fs, copy)) return std::nullopt;
  copy.time = fs.stat(copy.path).value_or(FileInfo()).modified;
  return *listing.entries.insert(listing.entries.begin(), std::move(copy));
}

void note_unscored(const Listing& listing, const std::string& metric, const Context& context) {
  std::set<std::int64_t> unscored;
  for (const Entry& entry : listing.entries) {
    if (entry.usable()) unscored.insert(entry.step);
  }
  for (const Entry& entry : listing.entries) {
    if (entry.usable() && entry.metrics.contains(metric)) unscored.erase(entry.step);
  }
  if (!unscored.empty())
    context.note(text("passed over {} with no {}", count_of(unscored.size(), "checkpoint"), printable(metric)));
}

}  // namespace

std::optional<double> Ranking::score(const Entry& entry) const {
  const auto found = entry.metrics.find(metric);
  return found == entry.metrics.end() || std::isnan(found->second) ? std::nullopt : std::optional(found->second);
}

std::vector<std::size_t> Ranking::order(const std::vector<Entry>& entries) const {
  std::vector<std::pair<double, std::size_t>> scored;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (const auto value = score(entries[i])) scored.emplace_back(mode == Mode::kMin ? -*value : *value, i);
  }
  std::ranges::sort(scored, std::greater());
  std::vector<std::size_t> indices;
  indices.reserve(scored.size());
  for (const auto& one : scored) indices.push_back(one.second);
  return indices;
}

std::optional<Mode> mode_from_name(std::string_view metric) {
  static const Pattern kLow(
      R"((^|_)(\w*loss(es)?|[wclts]er|per(?!_(sec|step|epoch|device|gpu|class|token|sample|batch))|eer|der|err|errors?|ppl|perplexity|r?mse|mae|mape|nll|fid|cost|\w*crossentropy|cross_entropy|bpc|bpb|distance)\d*(_|$))");
  static const Pattern kHigh(
      R"((^|_)(acc|\w*accuracy|f1|auc|auroc|(sacre)?bleu|rouge\w*|meteor|precision|recall|m?iou|io_u|m_ap|map|dice|psnr|ssim|rewards?|exact_match|r2|mrr|ndcg|ap)\d*(_|$))");
  const std::string words = in_words(metric);
  const bool low = kLow.search(words).has_value();
  // "neg_loss" and "loss_improvement" mean something else.
  static const Pattern kTwisted(R"((^|_)(neg|negative|inv|inverse|improvement|gain|scale)(_|$))");
  // "top1" is an accuracy, unless it is "top1_error".
  static const Pattern kTop(R"((^|_)top_?\d(_|$))");
  const bool high = kHigh.search(words) || (!low && kTop.search(words));
  if (low == high || kTwisted.search(words)) return std::nullopt;
  return low ? Mode::kMin : Mode::kMax;
}

std::vector<std::string> quality_metrics(const Listing& listing) {
  static const Pattern kIncidental(
      R"((^|_)(lr|learning_rate|runtime|\w*time\w*|elapsed|sec|per_second|grad_norm|epoch|step|flos|hp_metric|memory|num_\w+)(_|$))");
  std::vector<std::string> names;
  for (const std::string& name : all_metrics(listing)) {
    if (!kIncidental.search(in_words(name)) || mode_from_name(name)) names.push_back(name);
  }
  return names;
}

Ranking resolve(const Listing& listing, const Criterion& criterion) {
  const std::set<std::string> names = all_metrics(listing);
  if (names.empty()) {
    fail<NotFoundError>(
        "{}: no checkpoint has a score\n  hint: name a training log with --log, record scores with `tensorkeep score`, "
        "or choose with --last",
        listing.folder);
  }
  const std::string metric =
      criterion.metric.empty() ? default_metric(listing, names) : find_metric(listing, names, criterion.metric);
  if (const auto doubt = listing.unmatched.find(metric); doubt != listing.unmatched.end()) throw Error(doubt->second);
  std::optional<Mode> mode = criterion.mode;
  if (!mode && metric == kUnnamedMetric) mode = mode_from_name(criterion.metric);
  if (!mode && (metric == listing.metric || letters_of(metric) == letters_of(listing.metric))) mode = listing.mode;
  if (!mode) mode = mode_from_name(metric);
  if (!mode)
    fail("{}: it is not clear whether a low or a high {} is best\n  hint: give --min or --max", listing.folder,
         quote(metric));
  return {metric, *mode};
}

std::vector<Entry> choose_last(Listing& listing, std::size_t count, const Context& context) {
  std::vector<Entry> chosen;
  for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend() && chosen.size() < count; ++entry) {
    if (has_save(chosen, *entry)) continue;
    if (check(*context.fs, *entry)) chosen.push_back(*entry);
    note_passed_over(*entry, context);
  }
  std::ranges::reverse(chosen);
  return chosen;
}

Best choose_best(Listing& listing, std::size_t count, const Criterion& criterion, const Context& context) {
  if (asks_for_named_best(listing, criterion)) {
    context.note("the run records which checkpoint has the lowest loss, but no losses");
    Entry* entry = listing.find(listing.named_best);
    return {{"loss"}, entry && check(*context.fs, *entry) ? std::vector{*entry} : std::vector<Entry>()};
  }
  if (count == 1 && criterion.metric.empty() && !criterion.mode && !listing.best_copy.empty() &&
      !scores_decide(listing)) {
    if (const auto copy = take_best_copy(listing, *context.fs)) {
      context.note(text("no score decides, but the trainer kept {} as its best", copy->name));
      return {{std::string(kUnnamedMetric)}, {*copy}};
    }
  }
  Best best{resolve(listing, criterion)};
  std::vector<std::string> gone;
  // If none is finite, the model may hold an infinite constant, and the scores decide alone.
  const bool any_finite =
      std::ranges::any_of(listing.entries, [](const Entry& entry) { return entry.usable() && entry.finite; });
  for (const std::size_t i : best.ranking.order(listing.entries)) {
    if (best.entries.size() == count) break;
    Entry& entry = listing.entries[i];
    if (has_save(best.entries, entry)) continue;
    if (check(*context.fs, entry) && (entry.finite || !any_finite)) best.entries.push_back(entry);
    if (entry.state == State::kRemoved) gone.push_back(entry.name);
    note_passed_over(entry, context);
  }
  if (!any_finite && !best.entries.empty()) context.note("every checkpoint has NaN or infinity in its weights");
  if (!gone.empty() && best.entries.size() == count)
    context.note(text("passed over {}: well scored, but no longer there", some_of(gone)));
  note_unscored(listing, best.ranking.metric, context);
  return best;
}

}  // namespace tensorkeep
