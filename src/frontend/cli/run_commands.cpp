#include <cmath>

#include "containers/json.h"
#include "frontend/cli/history_table.h"
#include "frontend/cli/open_run.h"
#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "frontend/options.h"
#include "tasks/history.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/evaluator.h"
#include "tensorkeep/tasks/report/report.h"
#include "tensorkeep/tasks/run.h"
#include "tensorkeep/tasks/sweep.h"

namespace tensorkeep::cli {
namespace {

Exit run_latest(const Arguments& arguments, const Context& context) {
  LatestOptions options{.older_than = arguments.seconds("--older-than").value_or(0),
                        .or_newest = arguments.has("--or-newest"),
                        .pin = arguments.seconds("--pin")};
  if (arguments.has("--wait"))
    options.wait =
        arguments.string("--wait").empty() ? LatestOptions::kDefaultWait : arguments.seconds("--wait").value_or(0);
  const auto entry = open_run(arguments, context, arguments.has("--wait")).latest(options);
  if (!entry) {
    fail<NotFoundError>("{}: no complete checkpoint{}{}", arguments.string("RUN"),
                        options.older_than > 0 && !options.or_newest ? " that old" : "",
                        arguments.has("--wait") ? " came before the wait timed out" : "");
  }
  arguments.has("--json") ? print_json(to_value(*entry)) : print_path(entry->path);
  return kFine;
}

std::vector<std::string> runs_of(const Arguments& arguments, const Context& context) {
  return runs_in(arguments.all("RUN"), run_options_from(arguments.settings()), context);
}

Exit run_best(const Arguments& arguments, const Context& context) {
  const auto wanted = static_cast<std::size_t>(arguments.integer("--count", 1).value_or(1));
  const std::vector<std::string> runs = runs_of(arguments, context);
  const Best best = runs.size() == 1 ? open_run(runs[0], arguments, context).best(wanted)
                                     : Sweep(runs, run_options_from(arguments.settings()), context)
                                           .best(wanted, criterion_from(arguments.settings()));
  if (best.entries.empty())
    fail<NotFoundError>("{}: no complete checkpoint has a {} that is a number", join(runs, ", "), best.ranking.metric);
  const Value entries = Value::list();
  std::vector<std::string> scores;
  for (const Entry& entry : best.entries) {
    entries.push_back(to_value(entry));
    entries.items().back().add("score", best.ranking.score(entry));
    scores.push_back(text("{} {}", runs.size() == 1 ? entry.name : entry.path, brief(best.ranking.score(entry))));
    if (!arguments.has("--json")) print_path(entry.path);
  }
  if (arguments.has("--json"))
    print_json(
        Value::map({{"metric", best.ranking.metric}, {"mode", name_of(best.ranking.mode)}, {"checkpoints", entries}}));
  if (best.ranking.score(best.entries[0]))
    say(text("{} {}: {}{}", best.ranking.mode == Mode::kMin ? "lowest" : "highest", best.ranking.metric,
             trim(join(scores, ", ")),
             best.entries.size() < wanted ? text(" (only {} of the {} asked for)", best.entries.size(), wanted) : ""));
  return kFine;
}

Value history_as_value(const Listing& listing, const std::optional<Ranking>& ranking) {
  const Value entries = Value::list();
  for (const Entry& entry : listing.entries) entries.push_back(to_value(entry));
  const auto best = best_index(listing, ranking);
  return Value::map({{"trainer", listing.trainer},
                     {"metric", ranking ? Value(ranking->metric) : Value()},
                     {"best", best ? Value(listing.entries[*best].step) : Value()},
                     {"checkpoints", entries}});
}

Exit run_sweep_history(const std::vector<std::string>& runs, const Arguments& arguments, const Context& context) {
  Sweep sweep(runs, run_options_from(arguments.settings()), context);
  const SweepHistory history = history_of(sweep, criterion_from(arguments.settings()));
  if (!arguments.has("--json")) {
    print_history(history, *context.fs);
    return kFine;
  }
  const Value described = Value::list();
  for (const RankedRun& run : history.runs) {
    described.push_back(history_as_value(run.listing, run.ranking));
    described.items().back().add("run", run.listing.folder);
  }
  print_json(Value::map({{"best", history.best.empty() ? Value() : Value(history.best)}, {"runs", described}}));
  return kFine;
}

Exit run_history(const Arguments& arguments, const Context& context) {
  const std::vector<std::string> runs = runs_of(arguments, context);
  if (runs.size() > 1) return run_sweep_history(runs, arguments, context);
  const Listing listing = open_run(runs[0], arguments, context).history();
  if (listing.entries.empty()) fail<NotFoundError>("{}: no checkpoints", runs[0]);
  const auto ranking = ranking_if_clear(listing, criterion_from(arguments.settings()));
  if (arguments.has("--json")) {
    print_json(history_as_value(listing, ranking));
  } else {
    print_history(listing, ranking, *context.fs);
  }
  return kFine;
}

Exit run_watch(const Arguments& arguments, const Context& context) {
  clean_up_on_interrupt();
  Run run = open_run(arguments, context, true);
  const std::string bare_name = arguments.has("--metric") ? arguments.string("--metric") : "score";
  const Evaluator evaluate =
      arguments.has("--exec") ? command_evaluator(arguments.string("--exec"), bare_name, context) : Evaluator();
  WatchOptions options{.run = run.settings().reading, .evaluator = arguments.string("--exec")};
  options.backlog = evaluate ? Backlog::kUnevaluated : Backlog::kNewest;
  if (arguments.has("--all")) options.backlog = Backlog::kAll;
  if (arguments.has("--metric")) options.metrics = {bare_name};
  Watcher watcher(run.folder(), options, context);
  const std::int64_t most = arguments.integer("--count", 1).value_or(INT64_MAX);
  std::int64_t seen = 0;
  bool failed = false;
  for (std::optional<Entry> entry;
       seen < most && (entry = watcher.next(arguments.seconds("--timeout").value_or(HUGE_VAL)));) {
    // A command that is new to the run may turn out to measure what the checkpoint has already.
    const auto new_scores = [&](const std::string& path) {
      const Metrics scores = evaluate(path);
      watcher.learn(scores);
      return watcher.is_due(*entry) ? scores : Metrics();
    };
    const auto scores = evaluate ? run.evaluate(*entry, new_scores) : Metrics();
    if (evaluate && scores && scores->empty()) continue;
    ++seen;
    failed = failed || !scores;
    if (!scores) continue;
    std::string scored;
    for (const auto& [name, score] : *scores) scored += text("  {}={}", name, entry->metrics[name] = score);
    arguments.has("--json") ? print_json(to_value(*entry), {}) : print_path(entry->path, scored);
    finish_output();
  }
  if (seen == 0) fail<NotFoundError>("{}: no checkpoint came before the wait timed out", run.folder());
  return failed ? kTrouble : kFine;
}

Exit run_score(const Arguments& arguments, const Context& context) {
  Metrics metrics;
  for (const std::string& pair : arguments.all("NAME=VALUE")) {
    const std::size_t equals = pair.rfind('=');
    const auto value =
        equals == std::string::npos ? std::nullopt : parse_double(trim(std::string_view(pair).substr(equals + 1)));
    if (!value) fail("a score is written NAME=NUMBER, not {}", quote(pair));
    metrics[std::string(trim(pair.substr(0, equals)))] = *value;
  }
  open_run(arguments, context).score(arguments.integer("STEP").value_or(0), metrics);
  return kFine;
}

Exit run_report(const Arguments& arguments, const Context& context) {
  constexpr int kRefreshSeconds = 2;
  // Watching takes no more than a fifth of the time from the training beside it.
  constexpr double kRestPerWork = 4;
  clean_up_on_interrupt();
  const bool watch = arguments.has("--watch");
  if (arguments.has("--timeout") && !watch) fail("--timeout goes with --watch");
  const double end = now() + arguments.seconds("--timeout").value_or(HUGE_VAL);
  const Retention rules = retention_from(arguments.settings());
  Reporter reporter = Reporter::of_sweep(
      arguments.all("RUN"),
      {run_options_from(arguments.settings()), rules.criterion, watch ? kRefreshSeconds : 0, rules}, context);
  const std::string output = arguments.string("--output");
  reporter.write(output, arguments.has("--force"));
  print("wrote " + printable(output));
  finish_output();
  for (double rest = 0; watch;) {
    poll(std::min(rest, end - now()), context, [] { return false; });
    const double started = now();
    if (started >= end) reporter.end_watching();
    reporter.write(output, true);
    if (started >= end) break;
    rest = std::max<double>(kRefreshSeconds, kRestPerWork * (now() - started));
  }
  return kFine;
}

}  // namespace

std::vector<Command> run_commands() {
  const Option run = positional("RUN", "A run directory, from any trainer");
  const Option runs = positionals("RUN", "Run directories, from any trainer; or a folder of them");
  const Option step = positional("STEP", "As `history` shows it");
  return {
      {"latest",
       "Print the path of a run's newest complete checkpoint",
       {"latest runs/asr", "latest runs/asr --older-than 30m --wait 1h"},
       Options{run, option("--older-than", "TIME", "The newest that is at least this old"),
               flag("--or-newest", "If none is that old, the newest"),
               value_optional(option("--wait", "[TIME]", "Wait for one: two hours, unless told")),
               option("--pin", "TIME", "Keep it from being pruned for this long"), json_flag()} +
           listing_options(),
       run_latest},
      {"best",
       "Print the paths of the best checkpoints of a run or a sweep, best first",
       {"best runs/asr -n 5", "best sweep/*", "best ckpts --log train.log --metric Accuracy"},
       Options{runs, option("-n,--count", "N", "How many"), json_flag()} + scoring_options(),
       run_best},
      {"history",
       "Show the checkpoints and scores of a run or a sweep",
       {"history runs/asr --metric wer"},
       Options{runs, json_flag()} + scoring_options(),
       run_history},
      {"watch",
       "Print each checkpoint as it lands, or run an evaluator on it",
       {"watch runs/asr --exec 'python eval.py --model {}'"},
       Options{run,
               option("--exec", "COMMAND",
                      "Run this on each checkpoint that lacks its scores, and record the NAME=VALUE that it prints"),
               option("--metric", "NAME", "What to call a bare number that it prints"),
               flag("--all", "Start from the run's first checkpoint"),
               option("--timeout", "TIME", "Stop when none has come for this long"),
               option("-n,--count", "N", "Stop after this many"), json_flag()} +
           listing_options(),
       run_watch},
      {"score",
       "Record scores for a step",
       {"score runs/asr 9000 wer=0.081 cer=0.027"},
       Options{run, step, positionals("NAME=VALUE", "Scores")} + listing_options(),
       run_score},
      {"report",
       "Write a self-contained HTML page about a run or a sweep",
       {"report runs/asr -o report.html --watch", "report sweep/* -o sweep.html"},
       Options{runs, required(option("-o,--output", "FILE", "The page")),
               flag("--watch", "Keep it fresh during training"),
               option("--timeout", "TIME", "Stop watching after this long"), force_flag()} +
           retention_options() + scoring_options(),
       run_report},
  };
}

}  // namespace tensorkeep::cli
