// A crash, and an I/O error, at every single system call of a run's life.

#include <set>

#include "io/partial_outputs.h"
#include "io/paths.h"
#include "store/ledger.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

RunSettings crash_settings() {
  return {.retention = {.keep_last = 2, .keep_best = 1, .criterion = {"loss"}, .keep_resumable = 1}};
}
constexpr std::array<std::pair<std::int64_t, double>, 5> kLosses{{{1, 0.9}, {2, 0.1}, {3, 0.5}, {4, 0.6}, {5, 0.7}}};

/// What the program has been told is done.
struct Acknowledged {
  std::set<std::int64_t> saved;
  std::set<std::int64_t> scored;
};

/// Saves five steps, of which the second is best and gets its score late, then prunes by hand. On the way, files
/// are linked and training state is shed. Goes on after errors.
void live(const Context& context, Acknowledged& done) {
  const auto attempt = [](const auto& action) {
    try {
      action();
    } catch (const Error&) {
      return false;
    }
    return true;
  };
  std::optional<Run> run;
  while (!attempt([&] { run.emplace("/run", crash_settings(), context); })) {
  }
  for (const auto& one : kLosses) {
    const std::int64_t step = one.first;
    const Metrics metrics{{"loss", one.second}};
    if (!attempt([&] { run->save(step, fine_tuning_at(step), step == 2 ? Metrics() : metrics), run->wait(); }))
      continue;
    done.saved.insert(step);
    if (step != 2 || attempt([&] { run->score(step, metrics); })) done.scored.insert(step);
  }
  attempt([&] { run->prune({.keep_last = 1}, true); });
}

/// Such a call leaves the same disk behind as the call before it.
bool only_looks(std::string_view call) {
  return call == "stat" || call == "fstat" || call == "pread" || call == "list";
}

class Crash : public OnDisk {
 protected:
  /// Lives a run's life once for each call, which fails. Returns how many there are.
  int fail_each_call(bool takes_effect) {
    int calls = 1;
    for (int failing = 1; failing <= calls && !HasFatalFailure(); failing += kStride) {
      SCOPED_TRACE(failing);
      use(std::make_shared<SimulatedDisk>());
      disk->faults_take_effect = takes_effect;
      calls = 0;
      disk->fault = [&](std::string_view call, const std::string&) {
        return !(takes_effect && only_looks(call)) && ++calls == failing ? EIO : 0;
      };
      Acknowledged done;
      live(context, done);
      EXPECT_GE(done.saved.size(), kLosses.size() - 1);
      check_recovery(disk->after_crash(), done);
    }
    return calls;
  }

  /// Checks a disk, as found after a restart, against what had been acknowledged.
  void check_recovery(const std::shared_ptr<SimulatedDisk>& found, const Acknowledged& done) {
    use(found);
    tensorkeep::Run run("/run", crash_settings(), context);
    const Listing listing = run.history();
    ASSERT_EQ(join(listing.losses, "\n"), "");
    std::set<std::int64_t> present;
    Entry newest;
    for (const Entry& entry : listing.entries) {
      if (entry.state != State::kComplete) continue;
      ASSERT_TRUE(is_whole(entry));
      newest = entry;
      present.insert(entry.step);
    }
    ASSERT_TRUE(done.saved.empty() || (!present.empty() && *present.rbegin() >= *done.saved.rbegin()));
    ASSERT_TRUE(newest.resumable);
    ASSERT_TRUE(!done.scored.contains(2) || steps_of(run.best().entries) == Steps{2});

    // The next writer needs no help, and clears up.
    run.save(9, fine_tuning_at(9), {{"loss", 1.0}});
    std::set<std::string> expected{"/run/" + std::string(kJournalFolder)};
    for (const Entry& entry : run.history().entries) {
      if (entry.state == State::kRemoved) continue;
      expected.insert(entry.path);
      ASSERT_TRUE(is_whole(entry));
      ASSERT_FALSE(entry.pinned);
      ASSERT_EQ(context.fs->exists(entry.path + "/rank-00000.state.safetensors"), entry.step == 9) << entry.name;
    }
    ASSERT_EQ(value_at("/run"), 9);
    for (const std::string& name : context.fs->list("/run")) ASSERT_TRUE(expected.contains("/run/" + name)) << name;
    for (const std::string& file : disk->all_files()) ASSERT_FALSE(is_temporary_name(base_name(file))) << file;
  }
};

TEST_F(Crash, PowerCutAtEveryCall) {
  std::vector<std::pair<std::shared_ptr<SimulatedDisk>, Acknowledged>> moments;
  Acknowledged done;
  std::mt19937 luck(9);
  disk->fault = [&](std::string_view call, const std::string&) {
    if (only_looks(call)) return 0;
    for (std::mt19937* chance : {static_cast<std::mt19937*>(nullptr), &luck})
      moments.emplace_back(disk->after_crash(chance), done);
    return 0;
  };
  live(context, done);
  moments.emplace_back(disk->after_crash(), done);
  ASSERT_EQ(done.scored.size(), kLosses.size());
  for (std::size_t i = 0; i < moments.size(); i += kStride)
    ASSERT_NO_FATAL_FAILURE(check_recovery(moments[i].first, moments[i].second)) << "moment " << i;
}

TEST_F(Crash, IoErrorAtEveryCallAndThenAPowerCut) { EXPECT_GT(fail_each_call(false), 300); }

TEST_F(Crash, AnErrorThoughTheCallTookEffect) { EXPECT_GT(fail_each_call(true), 100); }

TEST_F(Crash, PowerCutOrErrorAtEveryCallOfARepair) {
  tensorkeep::Run run("/run", {}, context);
  for (const auto& [step, loss] : kLosses) run.save(step, fine_tuning_at(step), {{"loss", loss}});
  run.wait();
  const std::string journal = text("/run/{}/", kJournalFolder);
  for (const char* lost : {"0000000002.record", "0000000004.record", "0000000005.record"})
    context.fs->remove(journal + lost);
  context.fs->flush_removals(journal);
  const auto before = disk;
  std::vector<std::shared_ptr<SimulatedDisk>> moments;
  std::mt19937 luck(11);
  for (int failing = 0, calls = 0; failing <= calls; ++failing) {
    use(before->after_crash());
    disk->faults_take_effect = true;
    calls = 0;
    disk->fault = [&](std::string_view call, const std::string&) {
      if (only_looks(call)) return 0;
      if (failing == 0) moments.push_back(disk->after_crash(&luck));
      return ++calls == failing ? EIO : 0;
    };
    std::ignore = throws([&] { repair_run("/run", true, context); }, {});
    moments.push_back(disk->after_crash());
    if (calls < failing) break;
    calls = failing + 1;
  }
  ASSERT_GT(moments.size(), 40U);
  for (const auto& moment : moments) {
    use(moment);
    // However far the repair came, the strictest rules lose nothing.
    tensorkeep::Run("/run", {.retention = {.keep_last = 1, .keep_best = 0}}, context).save(9, fine_tuning_at(9));
    repair_run("/run", true, context);
    const Listing listing = tensorkeep::Run("/run", {}, context).history();
    ASSERT_TRUE(listing.losses.empty());
    ASSERT_EQ(steps_of(listing.entries), (Steps{1, 2, 3, 4, 5, 9}));
    for (const auto& [step, loss] : kLosses) ASSERT_EQ(listing.entries[step - 1].metrics.at("loss"), loss);
  }
}

TEST_F(Crash, PowerCutWhileTheJournalIsPacked) {
  tensorkeep::Run run("/run", crash_settings(), context);
  run.save(2, fine_tuning_at(2), {{"loss", 0.1}});
  for (int i = 0; i < 123; ++i) run.score(2, {{"other", i}});
  std::vector<std::shared_ptr<SimulatedDisk>> moments;
  std::mt19937 luck(10);
  disk->fault = [&](std::string_view call, const std::string&) {
    if (call == "fsync" || call == "rename" || (call == "remove" && luck() % 16 == 0))
      moments.push_back(disk->after_crash(&luck));
    return 0;
  };
  for (int i = 0; i < 5; ++i) run.score(2, {{"other", i}});
  disk->fault = {};
  ASSERT_LT(context.fs->list("/run/" + std::string(kJournalFolder)).size(), 10U);
  for (const auto& moment : moments) ASSERT_NO_FATAL_FAILURE(check_recovery(moment, {{2}, {2}}));
}

}  // namespace
}  // namespace tensorkeep::testing
