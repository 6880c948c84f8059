#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include "store/ledger.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

class Runs : public OnDisk {
 protected:
  std::unique_ptr<tensorkeep::Run> open_run(Retention retention = {}) {
    return std::make_unique<tensorkeep::Run>("/run", RunSettings{.retention = std::move(retention)}, context);
  }

  static void save(tensorkeep::Run& run, std::int64_t step, const Metrics& metrics = {}) {
    run.save(step, state_at(step), metrics);
    run.wait();
  }

  Steps present() { return steps_of(open_run()->history().entries); }

  std::optional<std::int64_t> restored_step() {
    std::vector<float> values(64);
    const auto step = open_run()->restore({{"w", DType::kFloat32, {64}, std::as_writable_bytes(std::span(values))}});
    EXPECT_EQ(values[63], step.value_or(0));
    return step;
  }

  void damage(std::int64_t step) {
    for (const std::string& file : disk->all_files()) {
      if (contains(file, text("step-{:09}", step)) && file.ends_with(".safetensors"))
        disk->content_of(file).back() ^= 1;
    }
  }
};

TEST_F(Runs, AFlippedByteIsNamedAndSkipped) {
  const auto run = open_run();
  for (const int step : {100, 200}) save(*run, step);
  damage(200);
  const Value report = verify("/run", context);
  EXPECT_FALSE(report["ok"].truthy());
  EXPECT_TRUE(contains(report["problems"].item(0).str(), "tensor \"w\""));
  EXPECT_EQ(restored_step(), 100);
  EXPECT_TRUE(contains(notes, "passed over step 200"));
  damage(100);
  EXPECT_TRUE(throws<DamagedError>([&] { restored_step(); }, {"every checkpoint is damaged"}));
}

TEST_F(Runs, NanIsNeverBestAndTiesGoToTheLater) {
  const auto run = open_run({.criterion = {"loss"}});
  const std::vector<std::pair<double, Steps>> cases{{NAN, {}}, {0.9, {2}}, {NAN, {2}}, {0.7, {4}}, {0.7, {5}}};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    save(*run, static_cast<std::int64_t>(i) + 1, {{"loss", cases[i].first}});
    EXPECT_EQ(steps_of(run->best().entries), cases[i].second);
  }
}

TEST_F(Runs, TheBestSurvivesARestartAndKeepingOne) {
  save(*open_run({.keep_last = 1}), 1, {{"loss", 0.2}});
  const auto restarted = open_run({.keep_last = 1});
  for (int step = 2; step <= 5; ++step) save(*restarted, step, {{"loss", 0.5}});
  EXPECT_EQ(present(), (Steps{1, 5}));
  EXPECT_EQ(value_at(restarted->best().entries.at(0).path), 1);
}

TEST_F(Runs, WhereTheDirectionIsUnclearBothEndsAreKept) {
  const auto run = open_run({.keep_last = 1});
  for (const auto& [step, score] : std::map<int, double>{{1, 5}, {2, 9}, {3, 1}, {4, 4}, {5, 6}})
    save(*run, step, {{"quality", score}});
  EXPECT_EQ(present(), (Steps{2, 3, 5}));
  EXPECT_TRUE(throws([&] { run->best(); }, {"--min or --max"}));
}

TEST_F(Runs, APinnedStepOutlivesPruningUntilItsLeaseEnds) {
  const auto run = open_run({.keep_last = 1});
  save(*run, 10);
  const auto watcher = open_run()->watch(Backlog::kNewest, 1);
  const auto taken = watcher->next(0);
  ASSERT_TRUE(taken);
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  for (int step = 11; step <= 15; ++step) save(*run, step);
  EXPECT_EQ(value_at(taken.value_or(Entry()).path), 10);
  watcher->release();
  // As a killed reader leaves it.
  run->pin(15, 0.05);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  save(*run, 16);
  EXPECT_EQ(present(), Steps{16});
  EXPECT_TRUE(throws<NotFoundError>([&] { run->pin(10); }, {"has been pruned"}));
}

TEST_F(Runs, AFullDiskIsRaisedOnceAndCostsNothing) {
  const auto run = open_run({.keep_last = 1});
  save(*run, 1);
  const auto files = disk->all_files();
  disk->fault = [](std::string_view call, const std::string&) { return call == "pwrite" ? ENOSPC : 0; };
  run->save(2, state_at(2));
  EXPECT_TRUE(throws<IoError>([&] { run->save(3, state_at(3)); }, {"/run/step-000000002", "No space left"}));
  EXPECT_EQ(disk->all_files(), files);
  disk->fault = {};
  save(*run, 4);
  EXPECT_EQ(present(), Steps{4});
}

TEST_F(Runs, ASaveHoldsTheValuesAtTheCallAndTheNextOneWaits) {
  std::promise<void> go;
  const std::shared_future<void> released = go.get_future();
  disk->fault = [&](std::string_view call, const std::string&) { return call == "pwrite" ? (released.wait(), 0) : 0; };
  const auto run = open_run();
  std::vector<float> values(64, 1);
  const Checkpoint state = checkpoint_of({make_tensor("w", DType::kFloat32, {64}, std::as_bytes(std::span(values)))});
  run->save(1, state);
  std::ranges::fill(values, 2);
  auto second = std::async(std::launch::async, [&] { run->save(2, state); });
  EXPECT_EQ(second.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  go.set_value();
  second.get();
  for (const Entry& entry : run->history().entries) EXPECT_EQ(value_at(entry.path), entry.step);
}

TEST_F(Runs, AStateOverTheMemoryLimitIsSavedAtOnce) {
  tensorkeep::Run run("/run", {.memory_limit = 16}, context);
  run.save(1, state_at(1));
  EXPECT_EQ(present(), Steps{1});
  EXPECT_TRUE(contains(notes, "does not fit in memory"));
}

TEST_F(Runs, LateScoresFindTheirCheckpoints) {
  const auto run = open_run({.keep_last = 2, .keep_best = 2, .criterion = {"wer"}});
  const auto evaluate = [&](int most) {
    const auto evaluator = open_run();
    const auto watcher = evaluator->watch();
    for (std::optional<Entry> entry; most-- > 0 && (entry = watcher->next(0));)
      evaluator->score(*entry, {{"wer", std::fabs(value_at(entry->path) - 4.4)}});
  };
  for (int step = 1; step <= 12; ++step) save(*run, step, {{"train_loss", 1.0 / step}});
  EXPECT_TRUE(contains(notes, "no score yet"));
  evaluate(2);
  save(*run, 13);
  evaluate(100);
  save(*run, 14);
  EXPECT_EQ(present(), (Steps{4, 5, 13, 14}));
}

TEST_F(Runs, TheLastFiniteStepSurvivesDivergence) {
  const auto run = open_run({.keep_last = 2});
  save(*run, 1);
  for (int step = 2; step <= 11; ++step) run->save(step, checkpoint_of({floats("w", std::vector<float>(64, NAN))}));
  run->wait();
  EXPECT_TRUE(contains(notes, "step 2 has NaN"));
  EXPECT_EQ(present(), (Steps{1, 10, 11}));
  EXPECT_EQ(restored_step(), 1);
  EXPECT_TRUE(contains(notes, "passed over step 11: its weights hold NaN"));
}

TEST_F(Runs, AWriterSuspendedAtAnyCallIsReplaced) {
  for (int suspended_at = 1, calls = 1; suspended_at <= calls; ++suspended_at) {
    use(std::make_shared<SimulatedDisk>());
    const auto old_writer = open_run({.keep_last = 1});
    save(*old_writer, 100);
    calls = 0;
    bool committed_before = false;
    bool inside = false;
    disk->fault = [&](std::string_view, const std::string&) {
      if (inside || ++calls != suspended_at) return 0;
      inside = true;
      committed_before = present().back() == 200;
      save(*open_run(), 150);
      inside = false;
      return 0;
    };
    const bool refused = throws<ReplacedError>([&] { save(*old_writer, 200); }, {"another writer"});
    disk->fault = {};
    if (calls < suspended_at) break;
    ASSERT_EQ(refused, !committed_before) << suspended_at;
    ASSERT_EQ(value_at("/run"), 150);
    ASSERT_TRUE(throws<ReplacedError>([&] { save(*old_writer, 300); }, {"another writer"}));
    ASSERT_EQ(present().back(), 150);
  }
}

TEST_F(Runs, AStorageErrorAtAnyCallIsNeverAFallBackOrANewRun) {
  const auto run = open_run();
  for (const int step : {1, 2}) save(*run, step);
  for (const int error : {EIO, EACCES}) {
    for (int failing = 1, calls = 1; failing <= calls; ++failing) {
      calls = 0;
      disk->fault = [&](std::string_view, const std::string&) { return ++calls == failing ? error : 0; };
      ASSERT_TRUE(throws<IoError>([&] { restored_step(); }, {"/run"}) || calls < failing) << failing;
      calls = std::max(calls, failing + (calls == failing));
    }
  }
}

TEST_F(Runs, ARollBackAbandonsLaterStepsButDestroysNeitherTheBestNorTheFurthest) {
  const Retention rules{.keep_last = 1, .criterion = {"loss"}};
  const auto first = open_run(rules);
  for (const auto& [step, loss] : std::map<int, double>{{100, 0.5}, {200, 0.1}, {300, 0.4}})
    save(*first, step, {{"loss", loss}});
  const auto second = open_run(rules);
  save(*second, 10, {{"loss", 0.9}});
  EXPECT_EQ(steps_of(second->best(5).entries), Steps{10});
  EXPECT_EQ(restored_step(), 10);
  EXPECT_EQ(steps_of(second->history().entries, State::kAbandoned), (Steps{200, 300}));
}

TEST_F(Runs, MilestonesAreKept) {
  Listing listing;
  for (int i = 1; i <= 12; ++i)
    listing.entries.push_back({.step = 100 * i, .time = 1000.0 * i, .state = State::kComplete});
  const auto kept = [&](const Retention& rules) {
    Steps steps;
    const RetentionPlan plan = plan_retention(listing, rules);
    for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
      if (plan.reasons[i]) steps.push_back(listing.entries[i].step);
    }
    return steps;
  };
  EXPECT_EQ(kept({.keep_every = 500}), (Steps{500, 1000, 1200}));
  EXPECT_EQ(kept({.keep_every_hours = 1}), (Steps{100, 500, 900, 1200}));
  EXPECT_EQ(kept({}).size(), 12U);
  EXPECT_TRUE(throws([&] { kept({.keep_last = 0}); }, {"at least 1"}));
}

TEST_F(Runs, PruningByHandSparesTheNewestSoundStep) {
  const auto run = open_run();
  for (const int step : {1, 2, 3}) save(*run, step);
  damage(3);
  run->prune({.keep_last = 1}, true);
  EXPECT_EQ(present(), Steps{2});
  EXPECT_EQ(steps_of(run->history().entries, State::kIncomplete), Steps{3});
}

TEST_F(Runs, AnAbandonedStepOpensByItsNumber) {
  save(*open_run({.keep_last = 1}), 30);
  save(*open_run({.keep_last = 1}), 1);
  EXPECT_EQ(open_run()->open_step(30).at("w").values<float>().at(0), 30);
  EXPECT_TRUE(contains(notes, "step 30 is one that the run had abandoned"));
}

TEST_F(Runs, ALateScoreSurvivesWhenItsStepIsSavedAgain) {
  const auto run = open_run();
  save(*run, 1);
  const Entry first = run->history().entries.at(0);
  open_run()->score(first, {{"cer", 0.1}});
  save(*run, 1);
  open_run()->score(first, {{"wer", 0.2}});
  save(*run, 1);
  EXPECT_EQ(run->history().entries.back().metrics, (Metrics{{"cer", 0.1}, {"wer", 0.2}}));
  EXPECT_FALSE(open_run()->watch()->next(0));
  run->save(1, state_at(2));
  EXPECT_TRUE(run->history().entries.back().metrics.empty());
}

TEST_F(Runs, EachEvaluatorGetsEveryStepThatLacksItsMetric) {
  const auto run = open_run();
  for (const int step : {1, 2, 3}) save(*run, step);
  const auto evaluate = [&](const std::string& metric, const WatchOptions& options) {
    Watcher watcher("/run", options, context);
    Steps seen;
    while (const auto entry = watcher.next(0)) {
      seen.push_back(entry->step);
      run->score(*entry, {{metric, 1}});
      watcher.learn({{metric, 1}});
    }
    return seen;
  };
  EXPECT_EQ(evaluate("loss", {}), (Steps{1, 2, 3}));
  EXPECT_EQ(evaluate("wer", {.metrics = {"wer"}}), (Steps{1, 2, 3}));
  EXPECT_EQ(evaluate("bleu", {.evaluator = "bleu.py"}), (Steps{1, 2, 3}));
  EXPECT_EQ(evaluate("bleu", {.evaluator = "bleu.py"}), Steps{});
  save(*run, 4);
  EXPECT_EQ(evaluate("cer", {}), (Steps{4, 1, 2, 3}));
  EXPECT_EQ(evaluate("bleu", {.evaluator = "bleu.py"}), Steps{4});
}

TEST_F(Runs, AStepThatCouldNotBeReadIsNotCommittedAndPrunesNothing) {
  const auto run = open_run({.keep_last = 1});
  save(*run, 1);
  Checkpoint deep = state_at(2);
  deep.tree = Value::tensor("w");
  for (int depth = 0; depth < 250; ++depth) deep.tree = Value::tuple({deep.tree});
  for (const Checkpoint& state : {deep, checkpoint_of({floats(std::string(5000, 'x'), {1})})}) {
    run->save(2, state);
    EXPECT_TRUE(throws([&] { run->wait(); }, {"step 2 was not saved", "limit"}));
  }
  EXPECT_EQ(restored_step(), 1);
  EXPECT_EQ(context.fs->list("/run").size(), 2U);
}

TEST_F(Runs, AReaderIsOvertakenAtAnyCallAndGoesOn) {
  const std::vector<std::function<void()>> readers{
      [&] { ASSERT_TRUE(verify("/run", context)["ok"].truthy()); },
      [&] { average({"/run"}, "/mean.npz", {.last = 2}, {.force = true}, context); },
      [&] { ASSERT_GE(value_at("/run"), 2); },
      [&] { ASSERT_TRUE(open_run()->resume([](const Checkpoint& step) { step.at("w").values<float>(); })); },
      [&] { ASSERT_FALSE(contains(Reporter("/run", {}, context).page(), "Damaged:")); }};
  for (std::size_t reader = 0; reader < readers.size(); ++reader) {
    for (int overtaken_at = 1, calls = 1; overtaken_at <= calls; overtaken_at += kStride) {
      SCOPED_TRACE(text("reader {}, call {}", reader, overtaken_at));
      use(std::make_shared<SimulatedDisk>());
      const auto trainer = open_run({.keep_last = 2, .keep_resumable = 1});
      const auto train = [&](int step) {
        trainer->save(step, checkpoint_of({state_at(step).tensors[0], floats("optimizer/w/exp_avg", {1})}));
        trainer->wait();
      };
      for (const int step : {1, 2}) train(step);
      calls = 0;
      std::atomic<bool> inside = false;
      disk->fault = [&](std::string_view, const std::string&) {
        if (inside || ++calls != overtaken_at) return 0;
        inside = true;
        // One more step sheds the newest and prunes the other; two prune both.
        for (int step = 3; step <= 3 + overtaken_at % 2; ++step) train(step);
        inside = false;
        return 0;
      };
      notes.clear();
      ASSERT_NO_FATAL_FAILURE(readers[reader]());
      disk->fault = {};
      ASSERT_FALSE(contains(notes, "damaged") || contains(notes, "missing")) << notes;
    }
  }
}

TEST_F(Runs, ManyScorersAndAWriterShareTheJournal) {
  const auto run = open_run();
  save(*run, 0);
  {
    std::vector<std::jthread> scorers;
    scorers.reserve(3);
    for (int scorer = 0; scorer < 3; ++scorer) {
      scorers.emplace_back([&, scorer] {
        Ledger ledger(*context.fs, "/run");
        for (int i = 0; i < 100; ++i)
          ledger.score(ledger.listing().entries[0].name, {{text("m{}\t{}%", scorer, i), i}});
      });
    }
    for (int step = 1; step <= 30; ++step) run->save(step, state_at(step));
  }
  const Listing listing = run->history();
  EXPECT_EQ(listing.entries.size(), 31U);
  EXPECT_EQ(listing.entries[0].metrics.size(), 300U);
  EXPECT_EQ(listing.entries[0].metrics.at("m2\t99%"), 99);
}

}  // namespace
}  // namespace tensorkeep::testing
