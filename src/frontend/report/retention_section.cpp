#include "frontend/report/retention_section.h"

#include <algorithm>
#include <set>

#include "frontend/report/commands.h"
#include "frontend/report/html.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Indices = std::vector<std::size_t>;

class RetentionTable {
 public:
  explicit RetentionTable(const RunFacts& run) : run_(run) {}

  void add_rule(const std::string& name, double value, const Indices& kept) {
    add(spelled_rule(name, value), kept);
    kept_by_rules_.insert(kept.begin(), kept.end());
  }

  bool is_kept_by_rule(std::size_t entry) const { return kept_by_rules_.contains(entry); }

  void add(const std::string& label, const Indices& entries) {
    constexpr std::size_t kStepsShown = 12;
    const std::set<std::size_t> distinct(entries.begin(), entries.end());
    std::set<std::int64_t> steps;
    std::uint64_t bytes = 0;
    for (const std::size_t i : distinct) {
      steps.insert(run_.listing.entries[i].step);
      bytes += run_.saves[i].bytes;
    }
    std::vector<std::string> shown;
    shown.reserve(steps.size());
    for (const std::int64_t step : steps) shown.push_back(std::to_string(step));
    if (shown.size() > kStepsShown) {
      shown.erase(shown.begin() + kStepsShown / 2, shown.end() - kStepsShown / 2 - 1);
      shown[kStepsShown / 2] = "…";
    }
    rows_.push_back(html::cell(label, "left") + html::cell(std::to_string(distinct.size())) +
                    html::cell(human_size(bytes)) + html::cell(join(shown, ", "), "left"));
  }

  std::string as_html(const std::string& id) const {
    const std::string headings = html::heading_cell("Rule", "left") + html::heading_cell("Saves") +
                                 html::heading_cell("Size") + html::heading_cell("Which", "left");
    return html::table("retention" + id, headings, rows_);
  }

 private:
  const RunFacts& run_;
  std::vector<std::string> rows_;
  std::set<std::size_t> kept_by_rules_;
};

void add_rules(const RunFacts& run, const Retention& rules, const RetentionPlan& plan, RetentionTable& table) {
  const auto number = [](std::int64_t count) { return static_cast<double>(count); };
  if (rules.prunes()) table.add_rule("keep_last", number(rules.keep_last.value_or(1)), plan.last);
  if (rules.prunes() && (rules.keep_best.value_or(0) > 0 || !plan.best.empty()))
    table.add_rule("keep_best", number(rules.keep_best.value_or(1)), plan.best);
  if (rules.keep_every) table.add_rule("keep_every", number(*rules.keep_every), plan.every_steps);
  if (rules.keep_every_hours) table.add_rule("keep_every_hours", *rules.keep_every_hours, plan.every_hours);
  if (!rules.keep_resumable) return;
  const std::set<std::size_t> shed(plan.to_shed.begin(), plan.to_shed.end());
  Indices resumable;
  for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
    const Entry& entry = run.listing.entries[i];
    if (plan.reasons[i] && entry.usable() && entry.resumable && !shed.contains(i)) resumable.push_back(i);
  }
  table.add(spelled_rule("keep_resumable", number(*rules.keep_resumable)) + " (with training state)", resumable);
}

}  // namespace

std::string retention_section(const RunFacts& run, const ReportOptions& options, const std::string& id) {
  if (!run.latest()) return "";
  Retention rules = run.rules;
  std::string lead = run.rules_are_the_writers ? "The training prunes by these rules." : "These rules would keep:";
  const bool is_applied = run.rules_are_the_writers && !rules.rules().empty();
  if (rules.rules().empty()) {
    rules.keep_last = 2;
    if (!quality_metrics(run.listing).empty()) rules.keep_best = 5;
    lead =
        text("{} For example, these would keep:",
             run.rules_are_the_writers ? "The training has no rules, and keeps every save." : "No rules were given.");
  }
  const RetentionPlan plan = plan_retention(run.listing, rules);
  RetentionTable table(run);
  add_rules(run, rules, plan, table);

  std::map<std::string, Indices> kept_otherwise;
  Indices unwanted;
  for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
    const Entry& entry = run.listing.entries[i];
    if (table.is_kept_by_rule(i) || entry.is_only_recorded()) continue;
    if (plan.reasons[i]) {
      kept_otherwise[plan.reasons[i]].push_back(i);
    } else {
      unwanted.push_back(i);
    }
  }
  for (const auto& [reason, entries] : kept_otherwise) table.add("also: " + reason, entries);
  if (!unwanted.empty()) table.add("kept by no rule", unwanted);
  std::string section = "<h2>Retention</h2>\n" + html::message(lead, "") + table.as_html(id);
  if (is_applied || (unwanted.empty() && plan.to_shed.empty())) return section;
  return section + html::message("To see what could safely go, and with --apply to delete it:", "") +
         html::command(prune_command(run, rules, options));
}

}  // namespace tensorkeep
