#include "tasks/average_inputs.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <set>

#include "conventions/running_means.h"
#include "conventions/save_names.h"
#include "core/portable_math.h"
#include "runs/list.h"
#include "tasks/locate.h"
#include "tasks/model_folder.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/sweep.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// The saves before and after the last `count` epochs; or stretches between saves, where those are not by epoch.
std::vector<Entry> ends_of_last(Listing& listing, std::size_t count, const Context& context) {
  const auto is_by_steps = [](const Entry& entry) { return !is_saved_by_epoch(entry.name); };
  const bool has_epochs = !std::ranges::all_of(listing.entries, is_by_steps);
  if (has_epochs) std::erase_if(listing.entries, is_by_steps);
  const std::vector<Entry> last = choose_last(listing, count + 1, context);
  // Epochs are often deleted by hand.
  const auto lies_before = [&](const Entry& entry) {
    if (!has_epochs) return last.size() > count;
    return plain_save_number(last.back().name).value_or(0) - plain_save_number(entry.name).value_or(0) ==
           static_cast<std::int64_t>(count);
  };
  const auto first = std::ranges::find_if(last, lies_before);
  if (first == last.end())
    fail(
        "{}: the mean over the last {} needs the save before them too, and it has no such complete one\n  hint: name "
        "the first and the last save",
        listing.folder, count);
  return {*first, last.back()};
}

Choice choose_from_run(const std::string& folder, const AverageOptions& options, LiveReading& reading,
                       const Context& context) {
  if (options.best && options.last) fail("give either --best or --last");
  const std::size_t wanted = options.best.value_or(options.last.value_or(SIZE_MAX));
  if (wanted == 0) fail("at least one checkpoint must be chosen");
  if (!context.fs->is_directory(folder))
    fail("{}: {}", folder, context.fs->exists(folder) ? "not a run directory" : "there is no such folder");
  Listing listing = list_run(*context.fs, folder, options.run, options.best ? Detail::kScores : Detail::kCheckpoints);
  for (const std::string& note : listing.notes) context.note(note);
  if (listing.entries.empty()) fail<NotFoundError>("{}: no checkpoints", folder);
  Best best;
  if (options.best) {
    best = choose_best(listing, wanted, options.criterion, context);
  } else {
    best.entries =
        options.running_mean ? ends_of_last(listing, wanted, context) : choose_last(listing, wanted, context);
  }
  if (best.entries.empty())
    fail<NotFoundError>("{}: no complete checkpoint{}", folder, options.best ? " has a score" : "");
  if (best.entries.size() < wanted && wanted != SIZE_MAX && !options.running_mean) {
    fail("{}: {} were asked for, but it has only {} complete{} {}\n  hint: give {} {}", folder, wanted,
         best.entries.size(), options.best ? ", scored" : "", best.entries.size() == 1 ? "checkpoint" : "checkpoints",
         options.best ? "--best" : "--last", best.entries.size());
  }
  Choice choice{
      .ranking = options.best ? std::optional(best.ranking) : std::nullopt, .from_run = true, .is_one_training = true};
  std::set<std::string> chosen;
  for (const Entry& entry : best.entries) chosen.insert(entry.name);
  for (const Entry& entry : listing.entries) {
    if (!chosen.contains(entry.name)) continue;
    reading.take(entry, listing);
    choice.add(entry, options.best ? best.ranking.score(entry) : std::nullopt, *context.fs);
  }
  return choice;
}

Choice choose_from_sweep(const std::vector<std::string>& runs, const AverageOptions& options, LiveReading& reading,
                         const Context& context) {
  if (options.last) fail("--last chooses from one run, but {} are given\n  hint: give --best-of-each N", runs.size());
  if (options.ema) fail("--ema weighs the saves of one run, but {} are given", runs.size());
  Sweep sweep(runs, options.run, context);
  Best chosen;
  if (options.best) {
    chosen = sweep.best(*options.best, options.criterion);
    if (!chosen.entries.empty() && chosen.entries.size() < *options.best)
      fail("{} were asked for, but the runs have only {} complete, scored ones", *options.best, chosen.entries.size());
  } else {
    const std::size_t wanted = options.best_of_each.value_or(1);
    const std::vector<Best> each = sweep.best_of_each(wanted, options.criterion);
    for (std::size_t i = 0; i < each.size(); ++i) {
      const std::vector<Entry>& own = each[i].entries;
      if (!own.empty() && own.size() < wanted) {
        fail(
            "{}: {} were asked for, but it has only {} complete, scored\n  hint: leave it out, or give --best-of-each "
            "{}",
            sweep.runs()[i].folder, wanted, own.size(), own.size());
      }
      chosen.ranking = each[i].ranking;
      chosen.entries.insert(chosen.entries.end(), own.begin(), own.end());
    }
  }
  if (chosen.entries.empty()) fail<NotFoundError>("{}: no complete checkpoint has a score", some_of(runs));
  Choice choice{.ranking = chosen.ranking, .from_run = true};
  for (const Listing& listing : sweep.runs()) {
    for (const Entry& listed : listing.entries) {
      const auto entry = std::ranges::find(chosen.entries, listed.path, &Entry::path);
      if (entry == chosen.entries.end()) continue;
      reading.take(*entry, listing);
      choice.add(*entry, chosen.ranking.score(*entry), *context.fs);
    }
  }
  return choice;
}

/// A path's text and its numbers, apart.
std::pair<std::string, std::vector<std::int64_t>> numbered_parts(std::string_view path) {
  std::pair<std::string, std::vector<std::int64_t>> parts;
  for (std::size_t start = 0; (start = path.find_first_of("0123456789")) != std::string_view::npos;) {
    const std::size_t end = std::min(path.find_first_not_of("0123456789", start), path.size());
    parts.first += path.substr(0, start);
    parts.second.push_back(parse_int(path.substr(start, end - start)).value_or(0));
    path.remove_prefix(end);
  }
  parts.first += path;
  return parts;
}

/// The share of the learning rate that is left at a time from 0 to 1.
double rate_left(Decay decay, double time) {
  if (decay == Decay::kCosine) return (1 + portable_cos(std::numbers::pi * time)) / 2;
  return 1 - (decay == Decay::kSqrt ? std::sqrt(time) : time);
}

/// A mean of saves is the oldest, plus each later stretch of the training times the weights of the saves that hold it.
/// So a save's weight is the rate before it, less the rate after. The decay ends one usual stretch after the newest.
std::vector<double> weights_of_decay(Decay decay, const std::vector<std::optional<std::int64_t>>& steps) {
  const std::size_t count = steps.size();
  const bool has_steps = std::ranges::all_of(steps, [](const auto& step) { return step.has_value(); }) &&
                         std::ranges::adjacent_find(steps, std::greater_equal()) == steps.end();
  const auto time_of = [&](std::size_t i) {
    const auto since_oldest = [&](std::size_t k) {
      return static_cast<double>(steps[k].value_or(0) - steps[0].value_or(0));
    };
    const bool goes_by_steps = has_steps && i > 0 && i < count;
    const double place = goes_by_steps ? since_oldest(i) * static_cast<double>(count - 1) / since_oldest(count - 1)
                                       : static_cast<double>(i);
    return place / static_cast<double>(count);
  };
  std::vector<double> weights(count);
  for (std::size_t i = 0; i < count; ++i) weights[i] = rate_left(decay, time_of(i)) - rate_left(decay, time_of(i + 1));
  return weights;
}

std::vector<double> weights_of_moving_average(double decay, std::size_t count) {
  if (!(decay > 0 && decay < 1)) fail("the decay must lie between 0 and 1, but it is {}", decay);
  std::vector<double> weights(count);
  for (std::size_t i = 0; i < count; ++i)
    weights[i] = std::pow(decay, static_cast<double>(count - 1 - i)) * (i == 0 ? 1 : 1 - decay);
  return weights;
}

}  // namespace

Decay parse_decay(std::string_view name) {
  const std::string word = lower(trim(name));
  if (word == "linear") return Decay::kLinear;
  if (word == "cosine") return Decay::kCosine;
  if (word == "sqrt") return Decay::kSqrt;
  fail("--decay takes linear, cosine or sqrt, not {}{}", quote(name),
       parse_double(word) ? "\n  hint: --ema takes the decay of a moving average" : "");
}

void Choice::add(const Entry& entry, std::optional<double> score, FileSystem& fs) {
  inputs.push_back({entry.path, entry.step, score});
  saves.push_back(survey(fs, entry));
}

Choice choose_inputs(const std::vector<std::string>& paths, const AverageOptions& options, LiveReading& reading,
                     const Context& context) {
  if (paths.empty()) fail("there are no checkpoints to average");
  if (options.best_of_each && (options.best || options.last)) fail("give one of --best, --best-of-each and --last");
  if (options.best_of_each == 0 || options.best == 0) fail("at least one checkpoint must be chosen");
  const bool is_weighed = options.ema || options.decay || !options.weights.empty();
  if (options.running_mean && (options.best || options.best_of_each || is_weighed))
    fail("--all-batches goes with --last N, or with two saves, and sets their weights itself");
  if (options.decay && (options.best || options.best_of_each)) fail("--decay weighs the last saves, not the best");
  if (options.best || options.last || options.best_of_each) {
    const std::vector<std::string> runs = runs_in(paths, options.run, context);
    if (runs.size() > 1 || options.best_of_each) return choose_from_sweep(runs, options, reading, context);
    return choose_from_run(runs[0], options, reading, context);
  }
  Choice choice;
  for (const std::string& path : paths) {
    Location location = locate(path, context, options.run);
    if (paths.size() == 1 && location.kind == Location::Kind::kSweep)
      fail("{}: which of its runs' checkpoints are meant?\n  hint: give --best-of-each N, or name one of {}", path,
           some_of(location.runs, 6));
    if (paths.size() == 1 && location.kind == Location::Kind::kRun) {
      if (!options.ema)
        fail("{}: which of the run's checkpoints are meant?\n  hint: give {}--last N", path,
             options.decay || options.running_mean ? "" : "--best N or ");
      return choose_from_run(path, options, reading, context);
    }
    choice.inputs.push_back({path});
    choice.saves.push_back(with_side_files(save_at(std::move(location), context), *context.fs));
  }
  return choice;
}

std::vector<std::size_t> by_age(const std::vector<Checkpoint>& inputs, bool from_run, bool is_moving) {
  std::vector<std::size_t> order(inputs.size());
  std::iota(order.begin(), order.end(), 0);
  if (from_run) return order;
  const auto is_of_series = [&](const Checkpoint& input) {
    return numbered_parts(input.path).first == numbered_parts(inputs[0].path).first;
  };
  if (std::ranges::all_of(inputs, [](const Checkpoint& input) { return input.step.has_value(); })) {
    std::ranges::stable_sort(order, {}, [&](std::size_t i) { return inputs[i].step; });
  } else if (is_moving && std::ranges::all_of(inputs, is_of_series)) {
    std::ranges::stable_sort(order, {}, [&](std::size_t i) { return numbered_parts(inputs[i].path).second; });
  }
  return order;
}

std::vector<double> weights_of_running_means(const std::vector<Checkpoint>& inputs, const AverageOptions& options) {
  if (inputs.size() != 2)
    fail("--all-batches takes two saves, the first and the last, but {} are given", inputs.size());
  if (!options.edits.part.empty() && options.edits.part != kRunningMeanPart)
    fail("give either --all-batches or --part");
  const auto first = static_cast<double>(batches_in_running_mean(inputs[0]));
  const auto second = static_cast<double>(batches_in_running_mean(inputs[1]));
  if (first == second) fail("the running mean was not added to between {} and {}", inputs[0].path, inputs[1].path);
  const double span = second - first;
  return {-first / span, second / span};
}

std::vector<double> weights_for(const std::vector<std::size_t>& oldest_first,
                                const std::vector<std::optional<std::int64_t>>& steps, const AverageOptions& options) {
  if (!options.ema && !options.decay) return options.weights;
  if (options.ema && options.decay) fail("give either --ema or --decay");
  if (!options.weights.empty()) fail("give either --weights or {}", options.ema ? "--ema" : "--decay");
  const std::size_t count = oldest_first.size();
  std::vector<std::optional<std::int64_t>> in_order(count);
  for (std::size_t i = 0; i < count; ++i) in_order[i] = steps[oldest_first[i]];
  const std::vector<double> by_place = options.decay ? weights_of_decay(*options.decay, in_order)
                                                     : weights_of_moving_average(options.ema.value_or(0), count);
  std::vector<double> weights(count);
  for (std::size_t i = 0; i < count; ++i) weights[oldest_first[i]] = by_place[i];
  return weights;
}

}  // namespace tensorkeep
