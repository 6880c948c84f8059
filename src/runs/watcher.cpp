#include "tensorkeep/runs/watcher.h"

#include <chrono>
#include <thread>
#include <utility>

#include "io/content_hash.h"
#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/list.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// A hash, as a command may hold a secret.
std::string key_of_evaluator(const std::string& name) { return "evaluator " + hash_of(bytes_of(name)); }

}  // namespace

bool poll(double timeout, const Observer& observer, const std::function<bool()>& attempt) {
  using Clock = std::chrono::steady_clock;
  constexpr double kInterval = 0.2;
  const auto start = Clock::now();
  while (!attempt()) {
    const double left = timeout - std::chrono::duration<double>(Clock::now() - start).count();
    if (left <= 0) return false;
    observer.progress(0, 0);
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(kInterval, left)));
  }
  return true;
}

Watcher::Watcher(std::string folder, WatchOptions options, Context context)
    : folder_(std::move(folder)), options_(std::move(options)), context_(std::move(context)) {}

Watcher::~Watcher() = default;

void Watcher::release() { lease_.reset(); }

void Watcher::learn(const Metrics& scores) {
  // A score that it gives only now and then is no reason to evaluate a checkpoint again.
  std::erase_if(options_.metrics, [&](const std::string& name) { return !has_learnt_ || !scores.contains(name); });
  if (options_.metrics.empty()) {
    for (const auto& score : scores) options_.metrics.insert(score.first);
  }
  has_learnt_ = true;
  if (options_.evaluator.empty() || std::exchange(is_remembered_, true)) return;
  Annotations(*context_.fs, listed_folder_).ledger_to_append_to().score(key_of_evaluator(options_.evaluator), scores);
}

void Watcher::recall_evaluator() {
  Entry recorded;
  Annotations(*context_.fs, listed_folder_).ledger().annotate(recorded, key_of_evaluator(options_.evaluator));
  is_remembered_ = recorded.evaluated;
  if (is_remembered_) options_.metrics.clear();
  for (const auto& score : recorded.metrics) options_.metrics.insert(score.first);
}

bool Watcher::is_due(const Entry& entry) const {
  if (options_.backlog != Backlog::kUnevaluated || !entry.evaluated) return true;
  const auto lacks = [&](const std::string& name) { return !entry.metrics.contains(name); };
  if (!options_.metrics.empty()) return std::ranges::any_of(options_.metrics, lacks);
  // One that has landed since we began can only have been scored by another.
  return !options_.evaluator.empty() || !backlog_.contains(entry.name) ||
         (!options_.metric_of_run.empty() && lacks(options_.metric_of_run));
}

void Watcher::look() {
  Listing listing = list_run(*context_.fs, folder_, options_.run, Detail::kCheckpoints);
  if (!listing.training.is_ours) {
    options_.metric_of_run.clear();
  } else if (options_.metric_of_run.empty()) {
    options_.metric_of_run = listing.metric;
  }
  listed_folder_ = listing.folder;
  if (!started_) {
    if (!options_.evaluator.empty()) recall_evaluator();
    for (const std::string& loss : listing.losses) context_.note(loss);
    for (const Entry& entry : listing.entries) backlog_.insert(entry.name);
  }
  for (Entry& entry : listing.entries) {
    // By time too: another trainer may write a name again.
    if (seen_.contains({entry.name, entry.time}) || !is_due(entry) || !check(*context_.fs, entry, Need::kResume))
      continue;
    seen_.emplace(entry.name, entry.time);
    if (!started_ && options_.backlog == Backlog::kNewest) pending_.clear();
    pending_.push_back(entry);
  }
  started_ = true;
}

std::optional<Entry> Watcher::next(double timeout) {
  release();
  std::optional<Entry> found;
  poll(timeout, context_, [&] {
    if (pending_.empty()) look();
    for (; !found && !pending_.empty(); pending_.pop_front()) {
      if (!is_due(pending_.front())) continue;
      if (options_.lease_seconds > 0 && is_own_run(*context_.fs, folder_of(pending_.front().path))) {
        lease_ = std::make_unique<Lease>(context_.fs, pending_.front(), options_.lease_seconds);
      }
      Entry entry = pending_.front();
      entry.state = State::kUnchecked;
      if ((!lease_ || lease_->is_present()) && check(*context_.fs, entry)) {
        found = std::move(entry);
      } else {
        context_.note(entry.name + " was removed or damaged before its turn came");
      }
    }
    return found.has_value();
  });
  return found;
}

}  // namespace tensorkeep
