#include "tensorkeep/runs/watcher.h"

#include <chrono>
#include <thread>

#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/list.h"
#include "trainers/check.h"

namespace tensorkeep {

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

void Watcher::look() {
  Listing listing = list_run(*context_.fs, folder_, options_.run, Detail::kCheckpoints);
  for (Entry& entry : listing.entries) {
    // By time too: another trainer may write a name again.
    if (seen_.contains({entry.name, entry.time}) || !check(*context_.fs, entry, Need::kResume)) continue;
    seen_.emplace(entry.name, entry.time);
    if (!started_ && options_.backlog == Backlog::kNewest) pending_.clear();
    if (!entry.evaluated || options_.backlog != Backlog::kUnevaluated) pending_.push_back(entry);
  }
  started_ = true;
}

std::optional<Entry> Watcher::next(double timeout) {
  release();
  std::optional<Entry> found;
  poll(timeout, context_, [&] {
    if (pending_.empty()) look();
    for (; !found && !pending_.empty(); pending_.pop_front()) {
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
