// The commands that decide what a run keeps.

#include "frontend/cli/open_run.h"
#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "tasks/history.h"

namespace tensorkeep::cli {
namespace {

Exit run_pin(const Arguments& arguments, const Context& context) {
  open_run(arguments, context).pin(arguments.integer("STEP").value_or(0), arguments.seconds("--for"));
  return kFine;
}

Exit run_unpin(const Arguments& arguments, const Context& context) {
  std::vector<std::int64_t> steps;
  for (const std::string& given : arguments.all("STEP")) {
    const auto step = parse_int(given);
    if (!step) fail("STEP must be a whole number, not {}", quote(given));
    steps.push_back(*step);
  }
  if (steps.empty() && !arguments.has("--recovered")) fail("give a STEP, or --recovered");
  Run run = open_run(arguments, context);
  for (const std::int64_t step : steps) run.unpin(step);
  if (arguments.has("--recovered")) print("unpinned " + count_of(run.unpin_recovered(), "step"));
  return kFine;
}

Exit run_prune(const Arguments& arguments, const Context& context) {
  const Retention rules = retention_from(arguments.settings());
  const bool apply = arguments.has("--apply");
  const Value kept = Value::list();
  const Value deleted = Value::list();
  std::size_t shed = 0;
  Table table({">STEP", "NAME", "PLAN"});
  for (const auto& [entry, reason, shed_files] : open_run(arguments, context).prune(rules, apply)) {
    const Value described = to_value(entry);
    described.add("companions", Value::list_of(entry.companions));
    std::string plan = "keep: " + reason;
    if (reason.empty()) {
      plan = entry.companions.empty() ? "delete" : "delete, with " + some_of(entry.companions);
      deleted.push_back(described);
    } else {
      described.add("reason", reason);
      kept.push_back(described);
    }
    if (!shed_files.empty()) {
      described.add("shed", Value::list_of(shed_files));
      plan = text("keep the model: {}; delete {}", reason, some_of(shed_files));
      ++shed;
    }
    table.add({std::to_string(entry.step), entry.name, plan});
  }
  if (arguments.has("--json")) {
    print_json(Value::map({{"applied", apply}, {"keep", kept}, {"delete", deleted}}));
    return kFine;
  }
  table.print();
  std::string doomed = count_of(deleted.items().size(), "checkpoint");
  if (rules.keep_resumable) doomed += text(", and the training state of {}", shed);
  print(apply ? "deleted " + doomed : text("nothing was deleted; --apply deletes {}", doomed));
  return kFine;
}

void print_repair(const Repair& repair, bool was_applied) {
  std::map<std::string, std::string> plans;
  for (const std::string& name : repair.resumable) plans[name] = "record that it has its training state";
  for (const std::string& name : repair.pinned) plans[name] = "pin: a lost record may have pinned or scored it";
  for (const Entry& entry : repair.recovered) {
    std::string plan = std::ranges::count(repair.pinned, entry.name) > 0 ? "recover and pin" : "recover";
    if (entry.state == State::kAbandoned) plan += ", as abandoned";
    for (const auto& [name, score] : entry.metrics) plan += text("  {}={:g}", name, score);
    plans[entry.name] = plan;
  }
  for (const Entry& entry : repair.missing) plans[entry.name] = "forget: its folder is missing";
  for (const auto& [name, fault] : repair.broken) plans[name] = "leave alone, as it is not whole: " + fault;
  Table table({"NAME", "PLAN"});
  for (const auto& [name, plan] : plans) table.add({name, plan});
  if (!plans.empty()) table.print();
  if (repair.damaged_records > 0) print(count_of(repair.damaged_records, "record") + " of the journal cannot be read");
  if (!repair.changes_anything()) {
    print("the journal needs no repair");
  } else if (!was_applied) {
    print("nothing was changed; --apply repairs the journal");
  } else if (repair.pinned.empty()) {
    print("repaired the journal");
  } else {
    print(text("repaired the journal, and pinned {}; `tensorkeep unpin --recovered` lets them be pruned",
               count_of(repair.pinned.size(), "step")));
  }
}

Exit run_repair(const Arguments& arguments, const Context& context) {
  const bool apply = arguments.has("--apply");
  const Repair repair = open_run(arguments, context).repair(apply);
  if (arguments.has("--json")) {
    print_json(to_value(repair, apply));
  } else {
    print_repair(repair, apply);
  }
  return kFine;
}

}  // namespace

std::vector<Command> upkeep_commands() {
  const Option run = positional("RUN", "A run directory, from any trainer");
  return {
      {"pin",
       "Keep a step from being pruned",
       {"pin runs/asr 9000 --for 1h"},
       Options{run, positional("STEP", "As `history` shows it"),
               option("--for", "TIME", "For this long, not for good")} +
           listing_options(),
       run_pin},
      {"unpin",
       "Let steps be pruned again",
       {"unpin runs/asr 9000"},
       Options{run, optional(positionals("STEP", "As `history` shows them")),
               flag("--recovered", "End the pins that steps got when records of the journal were lost")} +
           listing_options(),
       run_unpin},
      {"prune",
       "Show which checkpoints a policy would delete; with --apply, delete them",
       {"prune runs/asr --keep-last 2 --keep-best 5 --apply"},
       Options{run} + retention_options() + Options{flag("--apply", "Delete"), json_flag()} + scoring_options(),
       run_prune},
      {"repair",
       "Show what a run's journal has lost; with --apply, rebuild that from the step folders",
       {"repair runs/asr --apply"},
       Options{positional("RUN", "A run that tensorkeep wrote"), flag("--apply", "Repair. Nothing is deleted"),
               json_flag()},
       run_repair},
  };
}

}  // namespace tensorkeep::cli
