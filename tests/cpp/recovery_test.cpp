// Runs whose journal and folders disagree, and storage that is full or misbehaves.

#include <set>

#include "io/paths.h"
#include "store/ledger.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

class Recovery : public OnDisk {
 protected:
  void train(const Steps& steps, Retention retention = {}) {
    tensorkeep::Run run("/run", {.retention = std::move(retention)}, context);
    for (const std::int64_t step : steps) run.save(step, fine_tuning_at(step), {{"loss", loss_at(step)}});
    run.wait();
  }

  static double loss_at(std::int64_t step) { return static_cast<double>(step * 7 % 11); }
  static std::string record(int number) { return text("/run/{}/{:010}.record", kJournalFolder, number); }
  tensorkeep::Run run() { return tensorkeep::Run("/run", {}, context); }
  Steps steps_in(State state = State::kComplete) { return steps_of(run().history().entries, state); }

  std::string folder_of_step(std::int64_t step) {
    for (const std::string& name : context.fs->list("/run")) {
      if (name.starts_with(text("step-{:09}", step))) return "/run/" + name;
    }
    return "";
  }

  void copy(const std::string& from, const std::string& to) {
    for (const std::string& name : context.fs->list(from))
      context.fs->write(join_path(to, name), context.fs->read(join_path(from, name)), true);
  }

  std::optional<std::int64_t> resumed() {
    const auto entry = run().resume([](const Checkpoint& step) { step.at("w").values<float>(); });
    return entry ? std::optional(entry->step) : std::nullopt;
  }

  /// Deletes a file, or cuts it. Under that name alone, as a bad copy would.
  void spoil(const std::string& path, std::mt19937& random) {
    const std::string content = context.fs->read(path);
    if (random() % 2 == 0) {
      context.fs->remove(path);
    } else {
      context.fs->write(path, content.substr(0, random() % (content.size() - 1)), true);
    }
  }
};

TEST_F(Recovery, WhateverIsLostNoWholeStepGoesAndRepairBringsBackItsScores) {
  for (unsigned seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    use(std::make_shared<SimulatedDisk>());
    train({1, 2, 3}, {.keep_resumable = 2});
    run().pin(1);
    train({4, 5, 6});
    std::set<std::int64_t> whole{1, 2, 3, 4, 5, 6};
    const auto records = static_cast<int>(context.fs->list(text("/run/{}", kJournalFolder)).size());
    const int lost_from = seed % 3 == 0 ? static_cast<int>(random() % records) : records;
    for (int number = 0; number < records; ++number) {
      if (number >= lost_from) {
        context.fs->remove(record(number));
      } else if (random() % 5 == 0) {
        spoil(record(number), random);
      }
    }
    for (std::int64_t step = 1; step <= 6; ++step) {
      if (random() % 5 != 0) continue;
      whole.erase(step);
      const std::string folder = folder_of_step(step);
      if (random() % 3 == 0) {
        context.fs->remove(folder);
      } else {
        spoil(join_path(folder, random() % 2 == 0 ? "manifest.json" : "rank-00000.model.safetensors"), random);
      }
    }
    if (!whole.empty()) {
      ASSERT_EQ(resumed(), *whole.rbegin());
    }
    if (random() % 2 == 0) train({7});
    run().repair(true);
    train({8});
    ASSERT_FALSE(run().repair(false).changes_anything());
    for (const Entry& entry : run().history().entries) {
      if (whole.erase(entry.step) == 0) continue;
      ASSERT_EQ(entry.state, State::kComplete) << entry.step;
      ASSERT_EQ(entry.metrics, (Metrics{{"loss", loss_at(entry.step)}}));
      ASSERT_TRUE(is_whole(entry));
      ASSERT_TRUE(entry.step != 1 || entry.pinned);
    }
    ASSERT_TRUE(whole.empty());
  }
}

TEST_F(Recovery, StepsWhoseRecordsWereLostStayUntilTheyAreLetGo) {
  train({1, 2, 3}, {.criterion = {"loss", Mode::kMax}});
  context.fs->remove(text("/run/{}", kJournalFolder));
  EXPECT_FALSE(verify("/run", context)["ok"].truthy());
  EXPECT_EQ(steps_of(run().best().entries), Steps{3});
  train({4, 5}, {.keep_last = 1, .keep_best = 0});
  EXPECT_TRUE(contains(notes, "does not list steps 1, 2, 3"));
  EXPECT_EQ(steps_in(), (Steps{1, 2, 3, 5}));
  EXPECT_TRUE(verify("/run", context)["ok"].truthy());
  run().pin(2);
  EXPECT_EQ(run().unpin_recovered(), 3U);
  train({6}, {.keep_last = 1, .keep_best = 0});
  EXPECT_EQ(steps_in(), (Steps{2, 6}));
}

TEST_F(Recovery, AScoreDoesNotHideThatTheJournalLostItsEnd) {
  train({1});
  run().pin(1);
  train({2});
  for (const int lost : {2, 3, 4}) context.fs->remove(record(lost));
  for (int i = 0; i < 5; ++i) run().score(2, {{"wer", i}});
  train({3}, {.keep_last = 1, .keep_best = 0});
  EXPECT_EQ(steps_in(), (Steps{1, 2, 3}));
}

TEST_F(Recovery, APackThatWasCutHidesNoRecordBesideIt) {
  train({1});
  Ledger ledger(*context.fs, "/run");
  for (int i = 0; i < 125; ++i) ledger.score(ledger.present().at(0), {{text("m{}", i), i}});
  const std::string journal = text("/run/{}", kJournalFolder);
  copy(journal, "/aside");
  ledger.score(ledger.present().at(0), {{"last", 1}});
  copy("/aside", journal);
  disk->content_of(journal + "/0000000000.pack").resize(300);
  train({2});
  EXPECT_EQ(run().history().entries.at(0).metrics.size(), 126U);
}

TEST_F(Recovery, AStepThatIsNotWholeOrIsKnownToBeDamagedDisplacesNoOther) {
  const Retention rules{.keep_last = 1, .keep_best = 1};
  for (const bool is_emptied : {true, false}) {
    use(std::make_shared<SimulatedDisk>());
    train({2, 3, 8}, rules);
    train({9}, rules);
    const std::string best = folder_of_step(8);
    if (is_emptied) {
      for (const std::string& name : context.fs->list(best)) context.fs->remove(join_path(best, name));
      EXPECT_EQ(steps_of(run().best().entries), Steps{9});
    } else {
      disk->content_of(best + "/rank-00000.model.unchanged-1.safetensors").back() ^= 1;
      verify(best, context);
    }
    train({10, 14}, rules);
    EXPECT_NE(folder_of_step(10), "");
  }
}

TEST_F(Recovery, AStepThatWasFoundDamagedIsNotTheBestUntilItIsFoundSound) {
  train({2, 8});
  std::string& weights = disk->content_of(folder_of_step(8) + "/rank-00000.model.safetensors");
  weights.back() ^= 1;
  verify("/run", context);
  const auto files = disk->all_files();
  verify("/run", context);
  EXPECT_EQ(disk->all_files(), files);
  EXPECT_EQ(steps_of(run().best().entries), Steps{2});
  weights.back() ^= 1;
  EXPECT_TRUE(verify("/run", context)["ok"].truthy());
  EXPECT_EQ(steps_of(run().best().entries), Steps{8});
}

TEST_F(Recovery, AStepThatMayNotBeReadStopsNoPruning) {
  const Retention rules{.keep_last = 1, .keep_resumable = 1};
  train({8}, rules);
  disk->fault = [](std::string_view, const std::string& path) { return contains(path, "step-000000008") ? EACCES : 0; };
  train({9, 10, 14, 17}, rules);
  EXPECT_EQ(steps_in(), (Steps{10, 17}));
  EXPECT_EQ(steps_in(State::kUnreadable), Steps{8});
}

TEST_F(Recovery, TrainingStateThatIsBackIsNotDeletedOnAnOldRecordsWord) {
  train({1});
  copy(folder_of_step(1), "/aside");
  train({2}, {.keep_resumable = 1});
  const std::string first = folder_of_step(1);
  context.fs->remove(first);
  copy("/aside", first);
  run().prune({.keep_last = 5}, true);
  train({3});
  EXPECT_TRUE(run().history().entries.at(0).resumable);
  EXPECT_TRUE(is_whole(run().history().entries.at(0)));
}

TEST_F(Recovery, NothingOutsideTheRunIsShed) {
  train({1});
  const std::string linked = folder_of_step(1);
  copy(linked, "/archive");
  context.fs->remove(linked);
  disk->symlink("../archive", linked);
  Ledger(*context.fs, "/run").shed("", [] { return std::vector<std::string>{"../archive"}; });
  train({2, 3}, {.keep_resumable = 1});
  run().prune({.keep_resumable = 1}, true);
  EXPECT_EQ(context.fs->list("/archive").size(), 3U);
}

TEST_F(Recovery, PruningBesideAWriterAtAnyCallLeavesNothingMissing) {
  for (int pruned_at = 1, calls = 1; pruned_at <= calls; ++pruned_at) {
    use(std::make_shared<SimulatedDisk>());
    tensorkeep::Run trainer("/run", {.retention = {.keep_last = 1}}, context);
    trainer.save(1, state_at(1));
    trainer.wait();
    calls = 0;
    bool inside = false;
    disk->fault = [&](std::string_view, const std::string&) {
      if (inside || ++calls != pruned_at) return 0;
      inside = true;
      run().prune({.keep_last = 5}, true);
      inside = false;
      return 0;
    };
    trainer.save(2, state_at(2));
    trainer.wait();
    disk->fault = {};
    ASSERT_EQ(steps_in(), Steps{2}) << pruned_at;
    ASSERT_TRUE(run().history().losses.empty()) << pruned_at;
  }
}

TEST_F(Recovery, AStepThatJustMissedItsCommitFallsUnderRetention) {
  train({1, 2});
  context.fs->remove(record(2));
  EXPECT_EQ(resumed(), 2);
  EXPECT_TRUE(verify("/run", context)["ok"].truthy());
  train({3}, {.keep_last = 1, .keep_best = 0});
  EXPECT_EQ(steps_in(), Steps{3});
  EXPECT_EQ(folder_of_step(2), "");
}

TEST_F(Recovery, AStepOfAReplacedWriterIsNeverTheLatest) {
  train({1, 9});
  const std::string stray = folder_of_step(9);
  copy(stray, "/aside");
  context.fs->remove(stray);
  context.fs->remove(record(2));
  train({2});
  copy("/aside", stray);
  EXPECT_EQ(resumed(), 2);
  train({3});
  EXPECT_EQ(steps_in(), (Steps{1, 2, 3}));
  EXPECT_EQ(steps_in(State::kAbandoned), Steps{9});
}

TEST_F(Recovery, ADamagedRecordStopsPruningUntilItIsRepaired) {
  const Retention rules{.keep_last = 1, .keep_best = 0, .keep_resumable = 1};
  train({1, 2});
  run().pin(1);
  train({3});
  disk->content_of(record(3))[5] ^= 1;
  train({4}, rules);
  EXPECT_TRUE(contains(notes, "1 record of the run's journal cannot be read"));
  EXPECT_TRUE(throws<DamagedError>([&] { run().prune(rules, true); }, {"nothing is pruned", "repair"}));
  EXPECT_EQ(steps_in(), (Steps{1, 2, 3, 4}));
  const auto files = disk->all_files();
  EXPECT_EQ(run().repair(false).pinned.size(), 2U);
  EXPECT_EQ(disk->all_files(), files);
  run().repair(true);
  run().prune(rules, true);
  EXPECT_EQ(steps_in(), (Steps{1, 2, 4}));
}

TEST_F(Recovery, AMissingStepIsNotChosenAndHoldsNoPlace) {
  const Retention rules{.keep_last = 1, .keep_best = 2};
  train({2, 5, 6}, rules);
  context.fs->remove(folder_of_step(5));
  EXPECT_EQ(steps_of(run().best().entries), Steps{2});
  train({7, 14}, rules);
  EXPECT_EQ(steps_in(), (Steps{2, 7, 14}));
  EXPECT_EQ(steps_in(State::kMissing), Steps{5});
  EXPECT_EQ(verify("/run", context)["checkpoints"].item(1)["status"].str(), "missing");
  EXPECT_EQ(run().repair(true).missing.size(), 1U);
  EXPECT_TRUE(verify("/run", context)["ok"].truthy());
}

TEST_F(Recovery, ACopyOfALiveRunKeepsTheStepsThatItsJournalHasPruned) {
  const Retention rules{.keep_last = 1, .keep_best = 0};
  train({1}, rules);
  const std::string copied = folder_of_step(1);
  copy(copied, "/aside");
  train({2}, rules);
  context.fs->remove(folder_of_step(2));
  copy("/aside", copied);
  EXPECT_EQ(resumed(), 1);
  std::string& weights = disk->content_of(copied + "/rank-00000.model.safetensors");
  weights.back() ^= 1;
  EXPECT_TRUE(throws<DamagedError>(
      [&] { run().resume([](const Checkpoint& step) { read_all(*step.at("frozen").source); }); }, {}));
  weights.back() ^= 1;
  run().pin(1);
  train({3, 4}, rules);
  EXPECT_EQ(steps_in(), (Steps{1, 4}));
}

TEST_F(Recovery, ARestoreNeverStartsAfreshBesideWhatIsLeftOfAStep) {
  train({1});
  context.fs->remove(text("/run/{}", kJournalFolder));
  context.fs->remove(folder_of_step(1) + "/manifest.json");
  EXPECT_TRUE(throws<DamagedError>([&] { resumed(); }, {"had checkpoints"}));
  train({2}, {.keep_last = 1});
  EXPECT_TRUE(context.fs->exists(folder_of_step(1) + "/rank-00000.model.safetensors"));
}

TEST_F(Recovery, ACommitThatIsRecordedTwiceIsOne) {
  train({1});
  Journal journal(*context.fs, text("/run/{}", kJournalFolder), [](const Journal::Record&) {});
  journal.refresh();
  journal.append([&] { return Journal::Record{"commit", "1", base_name(folder_of_step(1)), "1", "finite"}; });
  run().prune({.keep_last = 1}, true);
  EXPECT_EQ(steps_of(run().history().entries, std::nullopt), Steps{1});
  EXPECT_EQ(resumed(), 1);
}

TEST_F(Recovery, ARenameWhoseAnswerIsLostCounts) {
  disk->faults_take_effect = true;
  disk->fault = [](std::string_view call, const std::string&) {
    return call == "rename" || call == "link" ? EEXIST : 0;
  };
  train({1, 2, 3, 4}, {.keep_last = 1, .keep_best = 0});
  EXPECT_EQ(context.fs->list(text("/run/{}", kJournalFolder)).size(), 8U);
  EXPECT_EQ(resumed(), 4);
}

TEST_F(Recovery, AMountWithNeitherRenameNorLinkTakesFilesInOrder) {
  disk->is_fuse = true;
  disk->fault = [](std::string_view call, const std::string&) {
    return call == "rename" || call == "link" ? ENOSYS : 0;
  };
  train({1, 2, 3, 4}, {.keep_last = 2, .keep_best = 0});
  EXPECT_EQ(steps_in(), (Steps{3, 4}));
  const Checkpoint large =
      checkpoint_of({{.name = "w", .shape = {6'000'000}, .source = repeated_source("1234", 24'000'000)}});
  run().save(5, large);
  EXPECT_EQ(resumed(), 5);
  EXPECT_TRUE(verify("/run", context)["ok"].truthy());
}

TEST_F(Recovery, AnErrorFromCloseFailsTheSave) {
  train({1});
  disk->fault = [](std::string_view call, const std::string& path) {
    return call == "close" && contains(path, ".safetensors") ? EIO : 0;
  };
  EXPECT_TRUE(throws<IoError>([&] { train({2}, {.keep_last = 1, .keep_best = 0}); }, {"cannot write"}));
  EXPECT_EQ(steps_in(), Steps{1});
}

TEST_F(Recovery, AStaleHandleIsOpenedAgain) {
  train({1});
  int reads = 0;
  disk->fault = [&](std::string_view call, const std::string& path) {
    return call == "pread" && path.ends_with(".record") && ++reads % 2 == 1 ? ESTALE : 0;
  };
  EXPECT_EQ(resumed(), 1);
}

TEST_F(Recovery, AStepThatCannotBeDeletedWarnsOnceAndGoesWhenItCan) {
  disk->fault = [](std::string_view call, const std::string& path) {
    return call == "remove" && contains(path, "step-000000001") ? EBUSY : 0;
  };
  tensorkeep::Run trainer("/run", {.retention = {.keep_last = 1}}, context);
  for (int step = 1; step <= 4; ++step) trainer.save(step, fine_tuning_at(step));
  EXPECT_EQ(steps_of(trainer.history().entries), Steps{4});
  EXPECT_EQ(split(notes, '\n').size(), 2U) << notes;
  EXPECT_TRUE(contains(notes, "could not be cleared"));
  disk->fault = {};
  trainer.save(5, fine_tuning_at(5));
  trainer.wait();
  EXPECT_EQ(context.fs->list("/run").size(), 2U);
}

TEST_F(Recovery, APrunedStepThatCannotBeReadStopsNoLaterWriter) {
  train({1});
  disk->fault = [](std::string_view, const std::string& path) { return contains(path, "step-000000001") ? EACCES : 0; };
  Ledger ledger(*context.fs, "/run");
  ledger.remove("", [&] { return ledger.present(); });
  train({2, 3}, {.keep_last = 1, .keep_best = 0});
  EXPECT_EQ(steps_in(), Steps{3});
}

TEST_F(Recovery, PruningAndSheddingWorkOnAFullDisk) {
  for (const Retention& rules : {Retention{.keep_last = 2, .keep_best = 0}, Retention{.keep_resumable = 2}}) {
    use(std::make_shared<SimulatedDisk>());
    train({1, 2, 3, 4, 5});
    const std::uint64_t capacity = disk->bytes_used();
    disk->fault = [&](std::string_view call, const std::string&) {
      return call == "pwrite" && disk->bytes_used() >= capacity ? ENOSPC : 0;
    };
    const std::vector<Verdict> verdicts = run().prune(rules, true);
    const auto is_touched = [](const Verdict& verdict) {
      return verdict.reason.empty() || !verdict.shed_files.empty();
    };
    EXPECT_EQ(std::ranges::count_if(verdicts, is_touched), 3);
    const Listing listing = run().history();
    EXPECT_TRUE(listing.losses.empty());
    for (const Entry& entry : listing.entries)
      EXPECT_EQ(entry.state == State::kComplete && entry.resumable, entry.step > 3);
  }
}

}  // namespace
}  // namespace tensorkeep::testing
