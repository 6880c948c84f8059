#include "tensorkeep/runs/retention.h"

#include <set>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The run's own spelling of the metric that the user or the trainer named, once a score has it.
std::optional<std::string> named_metric(const Listing& listing, const Criterion& criterion) {
  if (criterion.metric.empty() && listing.metric.empty()) return std::nullopt;
  try {
    return resolve(listing, {criterion.metric, Mode::kMin}).metric;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// The ranking that was asked for; else every one that could be meant.
std::vector<Ranking> possible_rankings(const Listing& listing, const Criterion& criterion) {
  const auto named = named_metric(listing, criterion);
  const std::vector<std::string> metrics = named ? std::vector{*named} : quality_metrics(listing);
  std::vector<Ranking> rankings;
  for (const std::string& metric : metrics) {
    std::optional<Mode> known = metrics.size() == 1 ? criterion.mode : std::nullopt;
    if (!known) known = direction_of(listing, metric);
    for (const Mode mode : {Mode::kMin, Mode::kMax}) {
      if (known.value_or(mode) == mode) rankings.push_back({metric, mode});
    }
  }
  return rankings;
}

/// One that cannot be read stays, but cannot stand in for others.
bool takes_a_place(const Entry& entry) { return entry.usable() && entry.state != State::kUnreadable; }

/// Admits so many saves, under however many names each has.
class Quota {
 public:
  explicit Quota(std::int64_t size) : size_(size) {}

  bool admits(const Entry& entry) {
    if (std::ssize(steps_) < size_) steps_.insert(entry.step);
    return steps_.contains(entry.step);
  }

 private:
  std::int64_t size_;
  std::set<std::int64_t> steps_;
};

class Planner {
 public:
  Planner(const Listing& listing, const Retention& rules)
      : listing_(listing), entries_(listing.entries), rules_(rules) {
    plan_.reasons.resize(entries_.size());
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (takes_a_place(entries_[i])) live_.push_back(i);
    }
  }

  RetentionPlan run() {
    Quota last(rules_.prunes() ? rules_.keep_last.value_or(1) : INT64_MAX);
    for (auto i = live_.rbegin(); i != live_.rend() && last.admits(entries_[*i]); ++i) {
      keep(*i, rules_.prunes() ? "last" : "no rule deletes whole checkpoints");
      plan_.last.push_back(*i);
    }
    if (rules_.keep_best != 0) keep_best();
    keep_milestones();
    const auto finite =
        std::ranges::find_if(live_.rbegin(), live_.rend(), [&](std::size_t i) { return entries_[i].finite; });
    if (finite != live_.rend()) keep(*finite, "last with finite weights");
    keep_the_rest();
    if (rules_.keep_best != 0) keep_unscored();
    if (rules_.keep_resumable) choose_what_to_shed(*rules_.keep_resumable);
    return std::move(plan_);
  }

 private:
  void keep(std::size_t i, const char* reason) {
    if (!plan_.reasons[i] && !entries_[i].is_only_recorded()) plan_.reasons[i] = reason;
  }

  void keep_best() {
    rankings_ = possible_rankings(listing_, rules_.criterion);
    const std::int64_t wanted = rules_.keep_best.value_or(1);
    // If none is finite, the model may hold an infinite constant, and the scores decide alone.
    const bool any_finite = std::ranges::any_of(live_, [&](std::size_t i) { return entries_[i].finite; });
    for (const Ranking& ranking : rankings_) {
      // An abandoned checkpoint is never chosen, but stays while it is among the best: the restart may be a mistake.
      Quota live(wanted);
      std::int64_t any = 0;
      for (const std::size_t i : ranking.order(entries_)) {
        if (!entries_[i].finite && any_finite) continue;
        if (takes_a_place(entries_[i]) && live.admits(entries_[i])) {
          keep(i, "best");
          plan_.best.push_back(i);
        }
        if ((takes_a_place(entries_[i]) || entries_[i].state == State::kAbandoned) && any++ < wanted)
          keep(i, "best, though abandoned");
      }
    }
    for (const std::size_t i : live_) {
      if (!listing_.named_best.empty() && entries_[i].name == listing_.named_best) keep(i, "best");
    }
  }

  void keep_milestones() {
    std::optional<double> previous;
    for (const std::size_t i : live_) {
      if (rules_.keep_every && entries_[i].step % *rules_.keep_every == 0) {
        keep(i, "every N steps");
        plan_.every_steps.push_back(i);
      }
      if (rules_.keep_every_hours && (!previous || entries_[i].time - *previous >= *rules_.keep_every_hours * 3600)) {
        keep(i, "every N hours");
        plan_.every_hours.push_back(i);
        previous = entries_[i].time;
      }
    }
  }

  void keep_the_rest() {
    std::optional<std::size_t> furthest;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const Entry& entry = entries_[i];
      if (entry.state == State::kMissing) keep(i, "its folder is missing");
      if (entry.pinned) keep(i, "pinned");
      if (!entry.spared.empty()) keep(i, entry.spared.c_str());
      if (entry.state == State::kUnreadable) keep(i, "cannot be read, and so not checked");
      if (entry.state == State::kIncomplete)
        keep(i, listing_.training.is_ours ? "damaged" : "incomplete, and may be being written");
      if (entry.state == State::kLeftover) keep(i, "not of this training");
      if (!rules_.prunes()) keep(i, "no rule deletes whole checkpoints");
      const bool is_ahead =
          entry.state == State::kAbandoned && (live_.empty() || entry.step > entries_[live_.back()].step);
      if (is_ahead && (rules_.keep_every_hours || (rules_.keep_every && entry.step % *rules_.keep_every == 0)))
        keep(i, "an abandoned milestone that the run has not reached again");
      if (entry.state == State::kAbandoned && entry.finite && (!furthest || entry.step >= entries_[*furthest].step))
        furthest = i;
    }
    if (furthest && (live_.empty() || entries_[*furthest].step > entries_[live_.back()].step))
      keep(*furthest, "abandoned, but further than the run has come");
  }

  /// An evaluator may be running behind.
  void keep_unscored() {
    const bool is_named = !rules_.criterion.metric.empty() || !listing_.metric.empty();
    if (!is_named && !rules_.keep_best && rankings_.empty()) return;
    const bool can_be_scored = !is_named || named_metric(listing_, rules_.criterion);
    const auto scored = [&](const Entry& entry) {
      return can_be_scored && std::ranges::any_of(rankings_, [&](const Ranking& ranking) {
               return entry.metrics.contains(ranking.metric);
             });
    };
    for (std::size_t i = entries_.size(); i-- > 0;) {
      if (entries_[i].state == State::kAbandoned || entries_[i].state == State::kLeftover) continue;
      if (scored(entries_[i])) break;
      if (entries_[i].usable() && !plan_.reasons[i]) ++plan_.awaiting_score;
      keep(i, "not scored yet");
    }
  }

  /// Training cannot go on from weights that have diverged, so such a save takes no place.
  void choose_what_to_shed(std::int64_t wanted) {
    std::set<std::int64_t> resumable;
    for (auto i = live_.rbegin(); i != live_.rend(); ++i) {
      const Entry& entry = entries_[*i];
      if (!plan_.reasons[*i] || !entry.resumable || resumable.contains(entry.step)) continue;
      if (std::ssize(resumable) >= wanted) {
        if (!entry.pinned) plan_.to_shed.push_back(*i);
      } else if (entry.finite) {
        resumable.insert(entry.step);
      }
    }
  }

  const Listing& listing_;
  const std::vector<Entry>& entries_;
  const Retention& rules_;
  std::vector<std::size_t> live_;
  std::vector<Ranking> rankings_;
  RetentionPlan plan_;
};

}  // namespace

void Retention::validate() const {
  if (keep_last.value_or(1) < 1) fail("keep_last must be at least 1: the newest checkpoint is always kept");
  if (keep_resumable.value_or(1) < 1) fail("keep_resumable must be at least 1: a training must be able to go on");
  if (keep_best.value_or(0) < 0) fail("keep_best must not be negative");
  if (keep_every.value_or(1) < 1 || !(keep_every_hours.value_or(1) > 0))
    fail("keep_every and keep_every_hours must be positive");
}

Metrics Retention::rules() const {
  Metrics rules;
  if (keep_last) rules["keep_last"] = static_cast<double>(*keep_last);
  if (keep_best) rules["keep_best"] = static_cast<double>(*keep_best);
  if (keep_every) rules["keep_every"] = static_cast<double>(*keep_every);
  if (keep_every_hours) rules["keep_every_hours"] = *keep_every_hours;
  if (keep_resumable) rules["keep_resumable"] = static_cast<double>(*keep_resumable);
  return rules;
}

Retention Retention::from_rules(const Metrics& rules) {
  const auto count = [&](const std::string& name, double least) -> std::optional<std::int64_t> {
    const auto found = rules.find(name);
    if (found == rules.end() || !(found->second >= least)) return std::nullopt;
    return static_cast<std::int64_t>(std::min(found->second, 0x1p62));
  };
  Retention retention{.keep_last = count("keep_last", 1),
                      .keep_best = count("keep_best", 0),
                      .keep_every = count("keep_every", 1),
                      .keep_resumable = count("keep_resumable", 1)};
  if (const auto hours = rules.find("keep_every_hours"); hours != rules.end() && hours->second > 0)
    retention.keep_every_hours = hours->second;
  return retention;
}

RetentionPlan plan_retention(const Listing& listing, const Retention& rules) {
  rules.validate();
  return Planner(listing, rules).run();
}

}  // namespace tensorkeep
