#include "tensorkeep/tasks/average.h"

#include <cmath>
#include <numeric>
#include <set>

#include "containers/json.h"
#include "conventions/metrics.h"
#include "conventions/roles.h"
#include "formats/format.h"
#include "io/paths.h"
#include "io/scratch_folder.h"
#include "runs/list.h"
#include "runs/live_reading.h"
#include "saves/agreement.h"
#include "tasks/export.h"
#include "tasks/locate.h"
#include "tasks/open_save.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/mean.h"
#include "tensorkeep/runs/watcher.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// The inputs, before they are opened. From a run they go from oldest to newest.
struct Choice {
  std::vector<Ingredient> inputs;
  /// For each input.
  std::vector<Save> saves;
  std::optional<Ranking> ranking;
  bool from_run = false;

  void add(const Entry& entry, std::optional<double> score, FileSystem& fs) {
    inputs.push_back({entry.path, entry.step, score});
    saves.push_back(survey(fs, entry));
  }
};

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
  const Best best = options.best ? choose_best(listing, wanted, options.criterion, context)
                                 : Best{.entries = choose_last(listing, wanted, context)};
  if (best.entries.empty())
    fail<NotFoundError>("{}: no complete checkpoint{}", folder, options.best ? " has a score" : "");
  if (best.entries.size() < wanted && wanted != SIZE_MAX) {
    fail("{}: {} were asked for, but it has only {} complete{} {}\n  hint: give {} {}", folder, wanted,
         best.entries.size(), options.best ? ", scored" : "", best.entries.size() == 1 ? "checkpoint" : "checkpoints",
         options.best ? "--best" : "--last", best.entries.size());
  }
  Choice choice{.ranking = options.best ? std::optional(best.ranking) : std::nullopt, .from_run = true};
  std::set<std::string> chosen;
  for (const Entry& entry : best.entries) chosen.insert(entry.name);
  for (const Entry& entry : listing.entries) {
    if (!chosen.contains(entry.name)) continue;
    reading.take(entry, listing);
    choice.add(entry, options.best ? best.ranking.score(entry) : std::nullopt, *context.fs);
  }
  return choice;
}

Choice choose(const std::vector<std::string>& paths, const AverageOptions& options, LiveReading& reading,
              const Context& context) {
  if (paths.empty()) fail("there are no checkpoints to average");
  const bool chooses = options.best || options.last;
  if (chooses && paths.size() > 1)
    fail("--best and --last choose from one run directory, but {} are given", count_of(paths.size(), "path"));
  if (chooses) return choose_from_run(paths[0], options, reading, context);
  Choice choice;
  for (const std::string& path : paths) {
    Location location = locate(path, context, options.run);
    if (paths.size() == 1 && location.kind == Location::Kind::kRun) {
      if (!options.ema) fail("{}: which of the run's checkpoints are meant?\n  hint: give --best N or --last N", path);
      return choose_from_run(path, options, reading, context);
    }
    choice.inputs.push_back({path});
    choice.saves.push_back(with_side_files(save_at(std::move(location), context), *context.fs));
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

/// The inputs' indices, from oldest to newest: by their recorded steps if all have one, else as they were given. For a
/// moving average, names that differ only in their numbers go by those: a shell lists 50 after 400.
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

std::vector<double> weights_for(const std::vector<std::size_t>& oldest_first, const AverageOptions& options) {
  if (!options.ema) return options.weights;
  if (!options.weights.empty()) fail("give either --weights or --ema");
  const double decay = *options.ema;
  if (!(decay > 0 && decay < 1)) fail("the decay must lie between 0 and 1, but it is {}", decay);
  const std::size_t count = oldest_first.size();
  std::vector<double> weights(count);
  for (std::size_t i = 0; i < count; ++i)
    weights[oldest_first[i]] = std::pow(decay, static_cast<double>(count - 1 - i)) * (i == 0 ? 1 : 1 - decay);
  return weights;
}

/// Names only as much of each path as tells the inputs apart: the result may be published.
std::string provenance(const Average& average) {
  std::set<std::string> names;
  for (const Ingredient& input : average.inputs) names.insert(base_name(input.path));
  const Value inputs = Value::list();
  const Value weights = Value::list();
  const Value scores = Value::list();
  for (const Ingredient& input : average.inputs) {
    inputs.push_back(names.size() == average.inputs.size()
                         ? base_name(input.path)
                         : join_path(base_name(folder_of(input.path)), base_name(input.path)));
    weights.push_back(input.weight);
    scores.push_back(input.score);
  }
  const Value record = Value::map({{"inputs", inputs}, {"weights", weights}});
  if (!average.metric.empty()) record.add("scores", Value::map({{average.metric, scores}}));
  return to_json(record);
}

/// The part of another input that is averaged with `part` of the last. A file has only one, whatever it is called.
PartChoice counterpart_in(const Save& save, const PartChoice& part, const Save& last, const std::string& wanted) {
  if (&save == &last) return part;
  if (const Part* namesake = save.is_folder ? save.find_part(part.part->name) : nullptr)
    return {namesake, part.inner_part};
  if (save.parts.size() > 1 && last.parts.size() > 1)
    fail<MismatchError>("{}: lacks the part {}, which {} has", save.path, quote(part.part->name), last.path);
  // An export of a part may be averaged with that part.
  const bool is_export_of_part = save.parts.size() == 1 && last.parts.size() > 1;
  return choose_part(save, is_export_of_part ? "" : wanted, Purpose::kExport, {});
}

void require_same_configurations(const Choice& choice, const std::vector<PartChoice>& parts,
                                 const AverageOptions& options, const Context& context) {
  std::vector<std::string> names;
  names.reserve(parts.size());
  for (const PartChoice& part : parts) names.push_back(part.part->name);
  for (const Save& save : std::span(choice.saves).first(choice.saves.size() - 1))
    require_same_configuration(choice.saves.back(), save, names, options.may_differ, context);
}

void note_what_is_averaged(const std::vector<Checkpoint>& inputs, std::size_t newest, const Average& average,
                           const std::string& part_name, const Context& context) {
  if (!context.on_note) return;
  const auto& tensors = average.checkpoint.tensors;
  const std::string source = printable(base_name(average.inputs[newest].path));
  const auto means = static_cast<std::size_t>(std::ranges::count_if(tensors, is_averaged));
  const auto of_optimizer = static_cast<std::size_t>(std::ranges::count(tensors, Role::kOptimizer, &Tensor::role));
  std::string note = text("averaging {} of {}", count_of(means, "tensor"), part_name);
  if (means < tensors.size()) {
    note += text("; {} of the optimizer and {} come from {}", of_optimizer,
                 count_of(tensors.size() - means - of_optimizer, "other"), source);
  }
  context.note(note);
  if (const auto differing = differing_but_not_averaged(inputs, newest); !differing.empty()) {
    context.note(
        text("not averaged, though they differ between the inputs, and taken from {}: {}; --role 'NAME=model' "
             "averages a float tensor",
             source, some_of(differing, 8)));
  }
}

struct PartAverage {
  Average average;
  /// The index of the input that gave all that is not averaged.
  std::size_t newest = 0;
};

/// Says whether an input is to lose all but its model. May be empty.
using WantsModelOnly = std::function<bool(const Checkpoint& input)>;

PartAverage average_part(const Choice& choice, const PartChoice& part, const AverageOptions& options,
                         const WantsModelOnly& wants_model_only, const Context& context) {
  const Context quiet = context.without_notes();
  std::vector<Checkpoint> inputs;
  std::vector<std::string> inner_parts;
  for (const Save& save : choice.saves) {
    const PartChoice own = counterpart_in(save, part, choice.saves.back(), options.edits.part);
    inputs.push_back(open_and_warn(save, *own.part, context));
    inner_parts.push_back(own.inner_part);
  }
  const std::vector<std::size_t> oldest_first = by_age(inputs, choice.from_run, options.ema.has_value());
  const std::size_t newest = oldest_first.back();
  Edits edits = options.edits;
  if (!edits.selection.model_only && wants_model_only && std::ranges::any_of(inputs, wants_model_only)) {
    edits.selection.model_only = true;
    const auto changes = [](const Tensor& tensor) { return tensor.role != Role::kModel || !tensor.weight_set.empty(); };
    if (std::ranges::any_of(inputs[newest].tensors, changes))
      context.note("writing the model alone (--model-only), as the format changes");
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    edits.part = inner_parts[i];
    inputs[i] = restructure(std::move(inputs[i]), edits, i == newest ? context : quiet);
  }

  Average average{.inputs = choice.inputs, .metric = choice.ranking ? choice.ranking->metric : ""};
  const std::vector<double> weights = weights_for(oldest_first, options);
  average.checkpoint = mean(inputs, {weights, newest, edits.dtype});
  for (std::size_t i = 0; i < weights.size(); ++i) average.inputs[i].weight = weights[i];
  average.checkpoint.metadata["tensorkeep.average"] = provenance(average);
  const bool has_several = choice.saves.back().parts.size() > 1;
  note_what_is_averaged(inputs, newest, average, has_several ? quote(part.part->name) : "the model", context);
  return {std::move(average), newest};
}

/// A folder gets every part, so one that only some inputs have cannot be passed over.
void require_same_parts(const std::vector<Save>& saves) {
  for (const Save& save : saves) {
    for (const Part& part : save.parts) {
      if (save.parts.size() > 1 && !saves.back().find_part(part.name))
        fail<MismatchError>("{}: lacks the part {}, which {} has\n  hint: choose one with --part", saves.back().path,
                            quote(part.name), save.path);
      if (saves.back().parts.size() > 1 && save.parts.size() == 1)
        fail<MismatchError>("{}: holds one model, but {} holds several\n  hint: choose one with --part", save.path,
                            saves.back().path);
    }
  }
}

Average write_average(Choice choice, const std::string& output, const AverageOptions& options,
                      const SaveOptions& save_options, const Context& context) {
  for (Save& save : choice.saves) exclude_output(save, output, *context.fs);
  const std::vector<PartChoice> parts =
      parts_for_output(choice.saves.back(), options.edits.part, output, save_options, context);
  const bool takes_all = options.edits.part.empty() && parts.size() == choice.saves.back().parts.size();
  if (takes_all) require_same_parts(choice.saves);
  require_same_configurations(choice, parts, options, context);
  std::vector<PartOutput> outputs;
  PartAverage main;
  SaveOptions settled = save_options;
  for (const PartChoice& part : parts) {
    // The first input settles the format, if the output's name does not.
    std::string format;
    const auto changes_format = [&](const Checkpoint& input) {
      const bool is_for_loader =
          !save_options.like.empty() || makes_model_folder(choice.saves.back(), *part.part, input, output);
      if (format.empty())
        format = output_format(input, output, is_for_loader ? for_model_folder(save_options, output) : save_options);
      if (is_for_loader) return true;
      if (save_options.format.empty() && is_loaded_whole(input, output)) return false;
      // One pickle's structure fits another.
      const auto keeps_objects = [](const std::string& name) { return find_format(name)->keeps == Keeps::kObjects; };
      return format != input.format && !(keeps_objects(format) && keeps_objects(input.format));
    };
    PartAverage result = average_part(choice, part, options, changes_format, context);
    if (parts.size() == 1 && !format.empty()) settled.format = format;
    outputs.push_back({*part.part, result.average.checkpoint, !options.edits.part.empty()});
    if (outputs.size() == 1 || part.part->is_main) main = std::move(result);
  }
  std::vector<Save> newest_first(choice.saves.rbegin(), choice.saves.rend());
  // Parts are known by the names that the last input has for them.
  if (choice.saves[main.newest].part_names() == choice.saves.back().part_names())
    std::swap(newest_first[0], newest_first[newest_first.size() - 1 - main.newest]);
  main.average.output = write_export(std::move(outputs), newest_first, output, settled, context);
  return std::move(main.average);
}

/// The evaluator's score that says whether an average is better.
Ranking judge_by(const Metrics& scores, const Ranking& run_ranking) {
  const Listing listing{.folder = "the evaluator's output", .entries = {{.metrics = scores}}};
  const bool same = scores.size() > 1 || scores.contains(run_ranking.metric) || !mode_from_name(scores.begin()->first);
  return resolve(listing,
                 same ? Criterion{scores.size() > 1 ? run_ranking.metric : "", run_ranking.mode} : Criterion());
}

}  // namespace

Average averaged(const std::vector<std::string>& paths, const AverageOptions& options, const Context& context) {
  LiveReading reading(context.fs);
  return reading.until_not_overtaken([&] {
    const Choice choice = choose(paths, options, reading, context);
    const PartChoice part = choose_part(choice.saves.back(), options.edits.part, Purpose::kExport, context);
    require_same_configurations(choice, {part}, options, context);
    return average_part(choice, part, options, {}, context).average;
  });
}

Checkpoint note_inputs(Average average, const Observer& observer) {
  std::vector<std::string> chosen;
  chosen.reserve(average.inputs.size());
  for (const Ingredient& input : average.inputs)
    chosen.push_back(base_name(input.path) + (input.score ? text(" ({} {:g})", average.metric, *input.score) : ""));
  observer.note(text("the weights are the average of {}", join(chosen, ", ")));
  return std::move(average.checkpoint);
}

Average average(const std::vector<std::string>& paths, const std::string& output, const AverageOptions& options,
                const SaveOptions& save_options, const Context& context) {
  LiveReading reading(context.fs);
  return reading.until_not_overtaken(
      [&] { return write_average(choose(paths, options, reading, context), output, options, save_options, context); });
}

Average greedy_average(const std::string& run, const std::string& output, const Evaluator& evaluator,
                       const AverageOptions& options, const SaveOptions& save_options, const Context& context) {
  if (!options.best || options.ema || !options.weights.empty())
    fail("--greedy goes with --best N, and with neither --weights nor --ema");
  if (!save_options.shard.empty()) fail("give either --greedy or --shard");
  if (!save_options.force && (context.fs->is_file(output) || context.fs->is_file(output + ".index"))) {
    fail("{}: exists already\n  hint: choose another name, or replace it with --force", output);
  }
  // The inputs are read again and again, for as long as the evaluator takes.
  LiveReading reading(context.fs, LiveReading::Pin::kAtOnce);
  const Choice all = reading.until_not_overtaken([&] { return choose({run}, options, reading, context); });
  const Ranking run_ranking = all.ranking.value_or(Ranking());
  std::vector<std::size_t> order(all.inputs.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = order.size() - 1 - i;
  std::ranges::stable_sort(order, [&](std::size_t a, std::size_t b) {
    return run_ranking.better(all.inputs[a].score.value_or(0), all.inputs[b].score.value_or(0));
  });

  const Context quiet = context.without_notes();
  std::set<std::size_t> kept;
  const auto kept_choice = [&] {
    Choice choice{.ranking = all.ranking, .from_run = true};
    for (const std::size_t i : kept) {
      choice.inputs.push_back(all.inputs[i]);
      choice.saves.push_back(all.saves[i]);
    }
    return choice;
  };
  std::optional<double> best;
  for (const std::size_t candidate : order) {
    kept.insert(candidate);
    const ScratchFolder scratch(*context.fs, output);
    const std::string trial =
        scratch.path_of(base_name(output)) + (output.ends_with('/') || context.fs->is_directory(output) ? "/" : "");
    const std::string written = write_average(kept_choice(), trial, options, save_options, quiet).output;
    const Metrics scores = evaluator(context.fs->is_directory(trial) ? trial : written);
    if (scores.empty()) fail("the evaluator gave no score");
    const Ranking ranking = judge_by(scores, run_ranking);
    const double score = scores.at(ranking.metric);
    if (!best && std::isnan(score))
      fail("the evaluator gives the best checkpoint, {}, a score of NaN", all.inputs[candidate].path);
    const bool improves = !best || ranking.better(score, *best);
    context.note(text("with {}: {} {:g}, {}", printable(base_name(all.inputs[candidate].path)),
                      printable(ranking.metric), score, improves ? "kept" : "not kept"));
    if (improves) {
      best = score;
    } else {
      kept.erase(candidate);
    }
  }
  return write_average(kept_choice(), output, options, save_options, context);
}

void follow_average(const std::string& run, const std::string& output, const AverageOptions& options,
                    SaveOptions save_options, double timeout, const std::function<void(const Average&)>& on_written,
                    const Context& context) {
  if (options.best || (!options.last && !options.ema)) fail("--follow goes with --last N or --ema DECAY");
  if (!save_options.shard.empty()) fail("give either --follow or --shard");
  const Context quiet = context.without_notes();
  Watcher watcher(run, {.run = options.run, .backlog = Backlog::kNewest, .lease_seconds = 0}, context);
  std::string previous;
  while (watcher.next(timeout)) {
    Listing listing = list_run(*context.fs, run, options.run, Detail::kCheckpoints);
    const std::vector<Entry> window = choose_last(listing, options.last.value_or(SIZE_MAX), quiet);
    if (window.empty() || window.back().name == previous) continue;
    if (window.size() < options.last.value_or(1)) {
      context.note(text("waiting: the run has {} of {} checkpoints", window.size(), *options.last));
      continue;
    }
    Choice choice{.from_run = true};
    try {
      for (const Entry& entry : window) choice.add(entry, std::nullopt, *context.fs);
      on_written(write_average(choice, replace_all(output, "{step}", std::to_string(window.back().step)), options,
                               save_options, previous.empty() ? context : quiet));
    } catch (const Error&) {
      // The trainer pruned one meanwhile, so a newer window is on its way.
      if (std::ranges::none_of(window, [&](const Entry& entry) { return was_pruned_meanwhile(*context.fs, entry); }))
        throw;
      continue;
    }
    previous = window.back().name;
    save_options.force = save_options.force || !contains(output, "{step}");
  }
}

}  // namespace tensorkeep
