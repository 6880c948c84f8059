#include "tensorkeep/tasks/report/report.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <set>
#include <utility>

#include "conventions/save_names.h"
#include "core/limits.h"
#include "frontend/report/charts.h"
#include "frontend/report/html.h"
#include "frontend/report/page.h"
#include "frontend/report/run_sections.h"
#include "frontend/report/sweep_sections.h"
#include "io/paths.h"
#include "runs/list.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/sweep.h"
#include "trainers/logs/log.h"

namespace tensorkeep {
namespace {

/// A live page is written at least this often, even if nothing has changed, to show that its writer lives.
constexpr double kSecondsBetweenSignsOfLife = 15;

/// Lightning begins a new version for each start of a training, also for a resume. They are drawn together.
void add_versions(FileSystem& fs, const std::string& folder, const RunOptions& options,
                  std::vector<std::string>& found) {
  std::vector<std::string> names = fs.is_directory(folder) ? fs.list(folder) : std::vector<std::string>();
  std::erase_if(names, [](const std::string& name) { return !names_logger_folder(name); });
  std::ranges::stable_sort(names, {}, [](const std::string& name) { return name.size(); });
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    const bool has_versions = fs.is_directory(path) && std::ranges::any_of(fs.list(path), names_logger_folder);
    if (has_versions) {
      add_versions(fs, path, options, found);
    } else if (fs.is_directory(path) && !list_run(fs, path, options, Detail::kCheckpoints).entries.empty()) {
      found.push_back(path);
    }
  }
}

std::vector<std::string> runs_or_versions_in(const std::vector<std::string>& paths, const RunOptions& options,
                                             const Context& context) {
  std::vector<std::string> named;
  for (const std::string& path : paths) {
    std::vector<std::string> versions;
    add_versions(*context.fs, path, options, versions);
    if (versions.size() < 2) versions = {path};
    named.insert(named.end(), versions.begin(), versions.end());
  }
  return runs_in(named, options, context);
}

}  // namespace

struct Reporter::State {
  std::vector<std::string> paths;
  ReportOptions options;
  Context context;

  std::map<std::string, RunReader> readers;
  std::set<std::string> losses_told;
  /// As last written.
  std::optional<PageContent> content;
  PageAge age;

  bool is_live() const { return options.refresh_seconds > 0; }
  std::vector<RunFacts> look_at_runs(std::string& notes);
  PageContent make_content();
  PageAge age_after(double started) const;
};

std::vector<RunFacts> Reporter::State::look_at_runs(std::string& notes) {
  // A live page shows at once what the headers say, and reads for a few seconds for each later version.
  constexpr double kSecondsOfReading = 5;
  const Context quiet = context.without_notes();
  const std::vector<std::string> folders = runs_or_versions_in(paths, options.run, quiet);
  RunReader::Effort effort{.reads_tensors = folders.size() == 1,
                           .deadline = HUGE_VAL,
                           .most_points = limits::kReportValues / folders.size()};
  if (is_live()) effort.deadline = content ? now() + kSecondsOfReading : 0;
  std::vector<RunFacts> runs;
  for (const std::string& folder : folders) {
    if (!is_live() && !content && !context.fs->exists(folder))
      throw IoError(text("{}: there is no such folder", folder), ENOENT);
    if (context.fs->is_file(folder)) continue;
    RunFacts run = readers.try_emplace(folder, folder, options, quiet).first->second.look(effort);
    for (const std::string& loss : run.listing.losses) {
      if (losses_told.insert(loss).second) context.note(loss);
    }
    const bool has_anything = !run.listing.entries.empty() || !run.memory.empty() || !run.curves.curves.empty();
    if (has_anything || (folders.size() == 1 && (is_live() || content))) {
      runs.push_back(std::move(run));
    } else {
      notes += html::message(text("passed over {}, which is no run with checkpoints", folder));
    }
  }
  if (runs.empty()) fail<NotFoundError>("{}: no checkpoints", join(paths, ", "));
  return runs;
}

PageContent Reporter::State::make_content() {
  std::string notes;
  std::vector<RunFacts> runs = look_at_runs(notes);
  // In a run that has only begun, the metric may be yet to come.
  const auto has_it = [&](const RunFacts& run) { return has_metric(run.listing, options.criterion.metric); };
  if (!is_live() && !content && !options.criterion.metric.empty() && std::ranges::none_of(runs, has_it))
    resolve(runs[0].listing, options.criterion);

  PageContent page;
  if (runs.size() == 1) {
    RunFacts& run = runs[0];
    run.name = base_name(spelled_out(without_credentials(run.path)));
    page = {run.name, alerts_of(run, "") + summary_of(run, options), details_of(run, options, "")};
  } else {
    give_short_names(runs);
    page.title = text("A sweep of {}", count_of(runs.size(), "run"));
    for (const RunFacts& run : runs) page.above += alerts_of(run, run.name + ": ");
    page.above += summary_of_sweep(runs, options, context.without_notes());
    page.below = details_of_sweep(runs, options);
  }
  Charts charts = charts_of(runs);
  page.above += notes;
  if (charts.is_empty && charts.single_values.empty())
    page.above +=
        html::message("No metrics were found. Name a log with --log, or record scores with `tensorkeep score`.");
  if (!charts.single_values.empty())
    page.below.insert(0, html::message(text("Logged only once: {}.", join(charts.single_values, "; "))));
  page.charts_json = std::move(charts.json);
  return page;
}

PageAge Reporter::State::age_after(double started) const {
  // The caller may rest for several times as long as a version took.
  constexpr double kMargin = 10;
  PageAge result{.written = now(), .refresh_seconds = options.refresh_seconds};
  if (is_live())
    result.good_for = 2 * (kSecondsBetweenSignsOfLife + options.refresh_seconds) + kMargin * (now() - started);
  return result;
}

Reporter::Reporter(const std::string& folder, ReportOptions options, Context context)
    : state_(std::make_unique<State>(State{{folder}, std::move(options), std::move(context)})) {
  state_->options.retention.validate();
}

Reporter::Reporter(Reporter&&) noexcept = default;
Reporter& Reporter::operator=(Reporter&&) noexcept = default;
Reporter::~Reporter() = default;

Reporter Reporter::of_sweep(std::vector<std::string> paths, ReportOptions options, Context context) {
  if (paths.empty()) fail("a report needs at least one run");
  Reporter reporter("", std::move(options), std::move(context));
  reporter.state_->paths = std::move(paths);
  return reporter;
}

std::string Reporter::page() {
  const double started = now();
  state_->content = state_->make_content();
  return whole_page(*state_->content, state_->age_after(started));
}

void Reporter::write(const std::string& path, bool force) {
  State& state = *state_;
  FileSystem& fs = *state.context.fs;
  const bool is_first = state.age.written == 0;
  if (is_first && !force && fs.exists(path))
    fail("{}: exists already\n  hint: choose another name, or replace it with --force", path);
  const double started = now();
  PageContent content;
  std::string failure;
  try {
    content = state.make_content();
  } catch (const Error& error) {
    const bool was_live = state.age.refresh_seconds > 0;
    if (!was_live || !state.content) throw;
    content = *state.content;
    failure = error.what();
    if (failure != state.age.failure) state.context.note(failure);
  }
  const bool is_fresh = state.is_live() && now() - state.age.written < kSecondsBetweenSignsOfLife;
  if (is_fresh && content == state.content && failure == state.age.failure) return;
  PageAge age = state.age_after(started);
  age.failure = failure;
  if (is_first) fs.clear_partial_outputs(folder_of(path));
  fs.write(path, whole_page(content, age), true);
  state.content = std::move(content);
  state.age = std::move(age);
}

void Reporter::end_watching() { state_->options.refresh_seconds = 0; }

}  // namespace tensorkeep
