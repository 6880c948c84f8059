#include "store/recovery.h"

#include <cerrno>
#include <filesystem>

#include "formats/manifest.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

using Cause = FoundStep::Cause;

/// A step that is not committed after this long has been left by a crash, and is worth a word.
constexpr double kSecondsToCommit = 5;

struct Inspection {
  std::string name;
  bool has_manifest = true;
  /// Empty if it is whole.
  std::string fault;
  StepSummary summary;
  bool was_shed = false;
  /// The fault is no damage: a later version may have written it.
  bool is_refused = false;
};

std::string fault_of_files(FileSystem& fs, const std::string& folder, const Inspection& step) {
  for (const auto& [name, file] : step.summary.files) {
    if (file.holds == Holds::kSideFile || (file.holds == Holds::kState && step.was_shed)) continue;
    const auto info = fs.stat(join_path(folder, name));
    // The marker may have come since we looked for it.
    if (!info && file.holds == Holds::kState && fs.exists(join_path(folder, kStateRemovedMarker))) continue;
    if (!info) return text("{} is missing", quote(name));
    if (info->size != file.size) return text("{} has {} bytes, not {}", quote(name), info->size, file.size);
  }
  return "";
}

Inspection inspect(FileSystem& fs, const std::string& run, const std::string& name, Looker looker) {
  const std::string folder = join_path(run, name);
  Inspection step{name};
  try {
    step.summary = read_step_summary(fs, folder);
    step.was_shed = fs.exists(join_path(folder, kStateRemovedMarker));
    step.fault = fault_of_files(fs, folder, step);
    if (step.fault.empty() && step.summary.version == 1 && looker == Looker::kWriter)
      step.summary.finite = !has_nan_weights(read_file(fs, join_path(folder, kManifestName)));
  } catch (const IoError& error) {
    if (error.code() != ENOENT && error.code() != ENOTDIR && error.code() != ESTALE) throw;
    step.has_manifest = false;
    step.fault = "it has no manifest";
  } catch (const Error& error) {
    step.fault = first_line_of(error.what());
    step.is_refused = dynamic_cast<const DamagedError*>(&error) == nullptr;
  }
  return step;
}

std::string writer_of(const std::string& name) { return parse_attempt(name).value_or(Attempt()).writer; }

class Comparison {
 public:
  Comparison(FileSystem& fs, Ledger& ledger, Looker looker) : fs_(fs), ledger_(ledger), looker_(looker) {}

  /// A live writer makes a folder before its commit, and records a removal before it deletes. So the folders are looked
  /// at between two readings of the journal, and only what both readings disagree with counts.
  Findings compare() {
    const std::vector<std::string> names = fs_.list(ledger_.folder());
    std::vector<std::string> unknown;
    std::ranges::copy_if(names, std::back_inserter(unknown),
                         [&](const auto& name) { return !ledger_.is_present(name); });
    if (names.size() - unknown.size() < ledger_.count_present()) {
      findings_.missing = ledger_.present();
      std::erase_if(findings_.missing,
                    [&](const std::string& name) { return std::ranges::binary_search(names, name); });
    }
    std::vector<Inspection> unlisted;
    for (const std::string& name : unknown) {
      if (!parse_attempt(name)) continue;
      const bool may_be_needed = looker_ == Looker::kWriter || !findings_.missing.empty();
      if (!may_be_needed && ledger_.was_removed(name)) continue;
      try {
        unlisted.push_back(inspect(fs_, ledger_.folder(), name, looker_));
      } catch (const IoError& error) {
        // A pruned step that can be neither read nor deleted must not stop the run.
        if (ledger_.was_removed(name)) continue;
        if (error.code() != EACCES && error.code() != EPERM) throw;
        unlisted.push_back({.name = name, .fault = error.what()});
      }
    }
    if (findings_.missing.empty() && unlisted.empty()) return {};
    ledger_.refresh();
    std::erase_if(findings_.missing, [&](const std::string& name) { return !ledger_.is_present(name); });
    std::ranges::reverse(findings_.missing);
    for (const Inspection& step : unlisted) {
      if (ledger_.was_removed(step.name)) {
        judge_pruned(step);
      } else if (!ledger_.is_present(step.name)) {
        judge_unknown(step);
      }
    }
    settle_causes();
    return std::move(findings_);
  }

 private:
  void judge_pruned(const Inspection& step) {
    const bool lacks_successor = !findings_.missing.empty() && ledger_.precedes(step.name, findings_.missing.back());
    if (step.fault.empty() && lacks_successor) {
      add(step, Cause::kSuccessorLost);
    } else if (step.fault.empty() && looker_ == Looker::kWriter) {
      add(step, Cause::kNotDeleted);
    } else if (!step.has_manifest || (!step.fault.empty() && !lacks_successor)) {
      findings_.remains.push_back(step.name);
    }
  }

  void judge_unknown(const Inspection& step) {
    const Ledger::Writer writer = ledger_.standing_of(writer_of(step.name));
    if (!step.has_manifest &&
        (writer != Ledger::Writer::kUncertain || holds_no_file(step.name) || is_in_progress(step))) {
      findings_.unfinished.push_back(step.name);
    } else if (!step.fault.empty()) {
      findings_.broken.emplace_back(step.name, step.fault);
    } else if (step.summary.journal_length > ledger_.length()) {
      has_lost_its_end_ = true;
      add(step, Cause::kRecordLost);
    } else if (writer == Ledger::Writer::kCurrent || (is_in_progress(step) && ledger_.damaged_records() == 0)) {
      add(step, Cause::kNotCommitted);
    } else {
      add(step, writer == Ledger::Writer::kReplaced ? Cause::kWriterReplaced : Cause::kRecordLost);
    }
  }

  /// Whether it is the current writer's, and later than all that it has committed.
  bool is_in_progress(const Inspection& step) const {
    const Attempt attempt = parse_attempt(step.name).value_or(Attempt());
    const std::vector<std::string> newest = ledger_.present(1);
    const Attempt last = newest.empty() ? Attempt() : parse_attempt(newest[0]).value_or(Attempt());
    return ledger_.is_writer(attempt.writer) && (last.writer != attempt.writer || last.number < attempt.number);
  }

  bool holds_no_file(const std::string& name) const {
    return std::ranges::none_of(fs_.list(join_path(ledger_.folder(), name)), is_rank_file);
  }

  void add(const Inspection& step, Cause cause) {
    const StepSummary& summary = step.summary;
    findings_.found.push_back({{.step = summary.step,
                                .name = step.name,
                                .path = join_path(ledger_.folder(), step.name),
                                .time = summary.time,
                                .metrics = summary.metrics,
                                .state = State::kComplete,
                                .finite = summary.finite,
                                .resumable = !step.was_shed},
                               summary.criterion,
                               cause});
  }

  void settle_causes() {
    std::vector<FoundStep>& found = findings_.found;
    std::ranges::stable_sort(found, {}, [](const FoundStep& step) { return step.entry.time; });
    // A crash leaves one step without its commit, and no more.
    const bool has_lost_records = std::ranges::count(found, Cause::kRecordLost, &FoundStep::cause) > 0 ||
                                  std::ranges::count(found, Cause::kNotCommitted, &FoundStep::cause) > 1;
    if (has_lost_records) {
      const bool is_loss_placed = ledger_.damaged_records() > 0 && !has_lost_its_end_;
      findings_.to_hold = is_loss_placed ? ledger_.present_before_damage() : ledger_.present();
    }
    for (FoundStep& step : found) {
      if (has_lost_records && step.cause == Cause::kNotCommitted) step.cause = Cause::kRecordLost;
      if (step.cause == Cause::kWriterReplaced) step.entry.state = State::kAbandoned;
      if (step.cause == Cause::kRecordLost || step.cause == Cause::kSuccessorLost)
        findings_.to_hold.push_back(step.entry.name);
    }
  }

  FileSystem& fs_;
  Ledger& ledger_;
  Looker looker_;
  Findings findings_;
  bool has_lost_its_end_ = false;
};

/// "step 20", or "steps 20, 30, 40 and 2 more".
std::string steps_named(const std::vector<std::string>& folders) {
  constexpr std::size_t kShown = 6;
  std::vector<std::string> steps;
  for (const std::string& name : std::span(folders).first(std::min(folders.size(), kShown)))
    steps.push_back(std::to_string(parse_attempt(name).value_or(Attempt()).step));
  const std::string more = folders.size() > kShown ? text(" and {} more", folders.size() - kShown) : "";
  return text("step{} {}{}", folders.size() == 1 ? "" : "s", join(steps, ", "), more);
}

}  // namespace

Findings compare_with_folders(FileSystem& fs, Ledger& ledger, Looker looker) {
  return Comparison(fs, ledger, looker).compare();
}

void adopt_found(Ledger& ledger, const Findings& findings) {
  // The pins come first, so that no crash leaves a step entered and free to be pruned.
  ledger.hold(findings.to_hold);
  for (const FoundStep& step : findings.found) ledger.adopt(step.entry, step.criterion);
}

void record_losses(FileSystem& fs, Ledger& ledger) {
  Findings findings = compare_with_folders(fs, ledger, Looker::kReader);
  if (!findings.to_hold.empty()) adopt_found(ledger, findings);
}

std::string why_not_whole(FileSystem& fs, const Entry& entry) {
  const Inspection step = inspect(fs, folder_of(entry.path), entry.name, Looker::kReader);
  return step.is_refused ? "" : step.fault;
}

void describe_findings(const Findings& findings, const Ledger& ledger, Listing& listing) {
  const std::string& run = ledger.folder();
  const auto add_loss = [&](const std::string& what, std::string_view remedy) {
    listing.losses.push_back(text("{}: {}\n  hint: {}", run, what, remedy));
    listing.notes.push_back(listing.losses.back());
  };
  if (ledger.damaged_records() > 0) {
    add_loss(text("{} of the run's journal cannot be read, so a pin or a score may be missing, and nothing is pruned",
                  count_of(ledger.damaged_records(), "record")),
             "`tensorkeep repair` mends the journal");
  }
  std::vector<std::string> recovered;
  for (const auto& [entry, criterion, cause] : findings.found) {
    if (cause == Cause::kRecordLost || cause == Cause::kSuccessorLost) {
      recovered.push_back(entry.name);
    } else if (cause != Cause::kNotDeleted && now() - entry.time > kSecondsToCommit) {
      listing.notes.push_back(
          text("{}: step {} is whole, but its writer never entered it in the journal; it counts as {}", run, entry.step,
               name_of(entry.state)));
    }
  }
  if (!recovered.empty()) {
    add_loss(text("the journal does not list {}, found whole; pins and late scores may be lost too, so the steps are "
                  "pinned",
                  steps_named(recovered)),
             "`tensorkeep repair` shows them, and `tensorkeep unpin --recovered` lets them be pruned");
  }
  if (!findings.missing.empty()) {
    add_loss(text("the journal lists {}, whose {} missing", steps_named(findings.missing),
                  findings.missing.size() == 1 ? "folder is" : "folders are"),
             "put back what was moved, or have the run forget it with `tensorkeep repair --apply`");
  }
  for (const auto& [name, fault] : findings.broken)
    add_loss(text("{} is not in the journal, and not whole: {}", name, fault), "complete the copy, or delete it");
  mark_missing(findings.missing, listing);
}

void mark_missing(const std::vector<std::string>& missing, Listing& listing) {
  const std::set<std::string_view> names(missing.begin(), missing.end());
  for (Entry& entry : listing.entries) {
    if (!names.contains(entry.name)) continue;
    entry.state = State::kMissing;
    entry.problem = text("{}: its folder is missing", entry.path);
  }
}

void note_held_steps(const Ledger& ledger, const Observer& observer) {
  std::vector<std::string> held = ledger.held();
  if (held.empty()) return;
  std::ranges::reverse(held);
  observer.note(
      text("{}: records were once lost, so a pin still keeps {}\n  hint: `tensorkeep unpin --recovered` ends it",
           ledger.folder(), steps_named(held)));
}

Listing list_own_run(FileSystem& fs, const std::string& folder) {
  Ledger ledger(fs, folder);
  const Findings findings = compare_with_folders(fs, ledger, Looker::kReader);
  ledger.stop_recording();
  adopt_found(ledger, findings);
  Listing listing = ledger.listing();
  describe_findings(findings, ledger, listing);
  const auto can_resume = [](const Entry& entry) { return entry.usable() && entry.resumable; };
  if (std::ranges::any_of(listing.entries, &Entry::usable) && std::ranges::none_of(listing.entries, can_resume))
    listing.notes.push_back(text("{}: no step has its training state, so a training cannot go on exactly", folder));
  return listing;
}

void report_verdict(FileSystem& fs, const std::string& step, bool is_sound) try {
  const bool has_own_name = is_url(step) || parse_attempt(base_name(step));
  const std::string folder = has_own_name ? step : std::filesystem::canonical(step).string();
  const std::string name = base_name(folder);
  if (!parse_attempt(name) || !fs.is_directory(join_path(folder_of(folder), kJournalFolder))) return;
  Ledger ledger(fs, folder_of(folder));
  // A run that only version 1 has written stays readable to it.
  if (ledger.version() == 1 || !ledger.is_present(name) || ledger.was_found_damaged(name) != is_sound) return;
  record_losses(fs, ledger);
  if (is_sound) {
    ledger.record_verdict({name}, true);
  } else {
    ledger.report_damage(name);
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the reader's own result is what matters.
}

}  // namespace tensorkeep
