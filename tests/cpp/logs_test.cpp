#include <numeric>

#include "conventions/metrics.h"
#include "support.h"
#include "trainers/logs/log.h"
#include "trainers/logs/scores.h"

namespace tensorkeep::testing {
namespace {

class Logs : public OnDisk {
 protected:
  /// The name of the best of `names`, or the error.
  std::string best(const std::vector<std::string>& names, const std::string& log, const Criterion& criterion = {},
                   RunOptions options = {}) {
    context.fs->remove("/run");
    for (const std::string& name : names)
      save(state_at(1), "/run/" + name, {.format = name.starts_with("ckpt-") ? "tf" : "safetensors"}, context);
    if (!log.empty()) context.fs->write(options.log = "/log", log, true);
    try {
      return tensorkeep::Run("/run", {.reading = options}, context).best(1, criterion).entries.at(0).name;
    } catch (const Error& error) {
      return error.what();
    }
  }
};

TEST_F(Logs, EveryWayOfSavingATableGivesTheSameAnswer) {
  const char* const logs[] = {
      "step,val_loss\n1000,0.5\n2000,0.25\n3000,0.3\n",
      "\xef\xbb\xbfStep;Val Loss\r\n1000;0,5\r\n2000;0,25\r\n3000;0,3",
      "sep=;\nResults of run 7\n\nSTEP;VAL_LOSS;\n1.000;0,5;\n;;\n2.000;0,25;\n3.000;0,3;\nMean;0,35;\n",
      "global_step\tval/loss\r1000\t5e-1\r2000\t2.5e-1\r3000\tNaN\r",
      "\"step\",\"note\",\"val_loss\"\n\"1,000\",\"a, \"\"b\"\"\",0.5\n\"2,000\",\"two\nlines\",0.25\n\"3,000\",,n/a\n",
      ",step,val_loss\n0,1000.0,50%\n1,2000.0,25%\n,step,val_loss\n2,3000.0,30%\n",
      "| step | val_loss |\n|---|---|\n| 1000 | 0.5 |\n| 2000 | 0.25 |\n| 3000 | 0.3 |\n",
      "  step   val_loss\n  1000   0.5\n  2000   0.25\n  3000   0.3\n",
      "# step val_loss\n1.0e+03 5.0e-01\n2.0e+03 2.5e-01\n",
      "step,val_loss\n1000,tensor(0.5)\n2000,\"tensor(0.25, device='cuda:0')\"\n",
      "step 1000: train loss 0.1, val loss 0.5\nstep 2000: train loss 0.2, val loss 0.25\n",
      "step 1000 \x1b[32mval_loss\x1b[0m: 0.5\nstep 2000 val_loss: \x1b[1;32m0.25\x1b[0m\n",
      "step 1000 AP@0.5: 9 val_loss: 5e-1\nstep 2000 AP@0.75: 1 val_loss: 2.5e-1\nstep 3000 AP@0.5: 2 val_loss: 3\n",
      "{\"_step\": 0, \"step\": 1000, \"val_loss\": 0.5}\n{\"_step\": 1, \"step\": 2000, \"val\\u005floss\": 0.25}\n",
      "step=1000 val_loss=0.5\nstep=2000 val_loss=25 %\n",
      R"([{"step": 1000, "val_loss": "0,5"}, {"step": 2000, "val_loss": "25%"}])",
      "step,split,loss\n1000,val,0.5\n1000,train,0.01\n2000,val,0.25\n2000,train,0.9\n3000,val,0.3\n",
      "checkpoint,val_loss\nruns/model-1000.pt,0.5\nC:\\runs\\model-2000.pt,0.25\n",
      R"({"step": 1000, "val": {"loss": 0.5}}

{"step": 2000, "val": {"loss": 0.25}}
{"step": 3000, "val": {"loss": NaN}}
{"step": 40)",
      R"([{"step": 1000, "val_loss": 0.5}, {"step": 2000, "val_loss": 0.25}])",
      "2026-01-02 10:00:01,120 step 1000 | val loss 0.5 | lr 1e-4\n2026-01-02 10:05:01,007 step 2000 | val loss 0.25\n",
      R"([train] step=1000 loss=0.01
[val] step=1000 loss=0.5
[val] step=2000 loss=tensor(0.25)
[train] step=2000 loss=0.9
)",
      R"(step: 1000, val_loss: 0.5
step: 2000, val_loss: 0.9
step: 3000, val_loss: 0.3
resuming
step: 2000, val_loss: 0.25
)",
  };
  for (const char* log : logs)
    EXPECT_EQ(best({"model-1000.pt", "model-2000.pt", "model-3000.pt"}, log, {"val_loss"}), "model-2000.pt") << log;
}

TEST_F(Logs, ALastLineThatIsCutShortGivesNoScore) {
  const char* const logs[] = {
      "step,val_loss\n1000,0.5\n2000,0.25\n3000,0.",
      "step;val_loss\r\n1000;0,5\r\n2000;0,25\r\n3000;0",
      "step,val_loss,lr\n1000,0.5,0.1\n2000,0.25,0.1\n3000,0.2",
      "step 1000 val_loss: 0.5\nstep 2000 val_loss: 0.25\nstep 3000 val_loss: 0",
      "{\"step\": 1000, \"val_loss\": 0.5}\n{\"step\": 2000, \"val_loss\": 0.25}\n{\"step\": 3000, \"val_loss\": 0.2",
  };
  const std::vector<std::string> names{"model-1000.pt", "model-2000.pt", "model-3000.pt"};
  for (const char* log : logs) EXPECT_EQ(best(names, log, {"val_loss"}), "model-2000.pt") << log;
  EXPECT_EQ(best(names, "step,val_loss\n1000,0.5\n2000,0.25\n3000,0.2"), "model-3000.pt");
  EXPECT_EQ(best(names, "step,val_loss\n1000,0.5\n2000,0.25\n3000,0\n"), "model-3000.pt");
}

TEST_F(Logs, DoubtIsAskedAbout) {
  const std::vector<std::string> names{"model-1.pt", "model-2.pt"};
  const struct {
    const char* log;
    const char* want;
  } cases[] = {
      {"epoch,loss\n0,3\n1,1\n2,2\n", "--epoch-offset"},
      {"step,loss\n0,3\n1,1\n2,2\n", "--epoch-offset"},
      {"epoch,loss,acc\n1,3,0.1\n2,1,0.2\n", "--metric"},
      {"epoch,fitness\n1,3\n2,1\n", "--min or --max"},
      {"epoch,loss\n1,3\n2,1\n1,0.5\n2,4\n", "2 trainings"},
      {"epoch,loss\n1,3\n2,oops\n", "line 3: \"oops\""},
      {"epoch;loss\n1;1,234\n2;2,345\n", "decimal or a thousands comma"},
      {"epoch,loss\n1,0,5\n2,0,25\n", "line 2 has 3 cells"},
      {"step,loss\n500,3\n900,1\n", "none of its scores belongs"},
      {"epoch,loss,loss\n1,3,1\n2,1,3\n", "two columns are named"},
      {"\xff\xfe", "UTF-16"},
  };
  for (const auto& c : cases) EXPECT_PRED2(contains, best(names, c.log), c.want) << c.log;
  EXPECT_EQ(best(names, cases[0].log, {}, {.epoch_offset = 1}), "model-2.pt");
  EXPECT_EQ(best(names, cases[4].log, {}, {.training = 2}), "model-1.pt");
}

TEST_F(Logs, EpochsAreWorkedOutWhereTheyCanBe) {
  const char* from_zero = "epoch,val_loss\n0,0.9\n1,0.1\n2,0.5\n";
  const char* from_one =
      "Epoch 1/3\n9/9 - loss: 2 - val_loss: 0.9\nEpoch 2/3\n9/9 - loss: 1 - val_loss: 0.1\nEpoch 3/3\n9/9 - loss: 0 - "
      "val_loss: 0.5\n";
  EXPECT_EQ(best({"m-0.pt", "m-1.pt", "m-2.pt"}, from_zero), "m-1.pt");
  EXPECT_EQ(best({"m-1.pt", "m-2.pt", "m-3.pt"}, from_zero), "m-2.pt");
  EXPECT_EQ(best({"m-0.pt", "m-1.pt", "m-2.pt"}, from_one), "m-1.pt");
  EXPECT_EQ(best({"m-2.pt", "m-3.pt"}, from_one), "m-2.pt");
  EXPECT_EQ(best({"m.01-0.90.pt", "m.02-0.10.pt"}, from_zero), "m.02-0.10.pt");
  EXPECT_EQ(best({"ckpt-1", "ckpt-2", "ckpt-3"}, from_zero), "ckpt-2");
  EXPECT_EQ(best({"m-1.pt", "m-2.pt", "m-3.pt"}, R"({"loss": [3, 2, 1], "val_loss": [0.9, 0.1, 0.5]})"), "m-2.pt");
  EXPECT_PRED2(contains, best({"ckpt-1", "ckpt-9"}, from_zero), "not saved once an epoch");
}

TEST_F(Logs, ScoresInNamesAreRead) {
  EXPECT_EQ(best({"resnet50-lr0.01-e9-val_acc0.75.pt", "resnet50-lr0.01-e10-val_acc0.70.pt"}, ""),
            "resnet50-lr0.01-e9-val_acc0.75.pt");
  EXPECT_EQ(best({"e=1-val_f1=0.5.pt", "e=2-val_f1=0.6.pt", "e=3-val_f1=nan.pt"}, ""), "e=2-val_f1=0.6.pt");
  EXPECT_EQ(best({"w.01-0.52.pt", "w.02--0.31.pt"}, "", {.mode = Mode::kMin}), "w.02--0.31.pt");
  EXPECT_PRED2(contains, best({"w.01-0.52.pt", "w.02-0.31.pt"}, ""), "--min or --max");
  EXPECT_PRED2(contains, best({"G_1.pt", "G_2.pt", "D_1.pt", "D_2.pt"}, ""), "--pattern");
}

TEST_F(Logs, LinesOfOneShapeKeepTheirOwnNamesAndNumbers) {
  context.fs->write("/log",
                    "step 9 AP@0.5: 1.5 top1 -2e-3\nstep 10 AP@0.75: 22.25 top1 0.125\nstep 1,100 AP@0.5: 3,5\n", true);
  const std::vector<LogRecord> records = read_log(*context.fs, "/log").records;
  ASSERT_EQ(records.size(), 3);
  EXPECT_EQ(records[0].metrics, (Metrics{{"AP@0.5", 1.5}, {"top1", -2e-3}}));
  EXPECT_EQ(records[1].metrics, (Metrics{{"AP@0.75", 22.25}, {"top1", 0.125}}));
  EXPECT_EQ(records[2].metrics, (Metrics{{"AP@0.5", 3.5}}));
  EXPECT_EQ(records[2].step, 1100);
}

/// Matching, on entries whose facts are set by hand.
class ScoreMatching : public OnDisk {
 protected:
  using Scores = std::vector<double>;
  static constexpr double kNone = -1;

  void add_saves(Counts counts, const std::vector<std::int64_t>& numbers) {
    for (const std::int64_t number : numbers)
      listing.entries.push_back({.step = number, .name = text("save-{}", number), .counts = counts});
  }

  /// A table whose "val_loss" is its position, so that a score tells which row it came from.
  static std::string rows(std::string_view unit, int first, int last, int stride = 1) {
    std::string table = text("{},val_loss\n", unit);
    for (int position = first; position <= last; position += stride) table += text("{0},{0}\n", position);
    return table;
  }

  /// Each entry's "val_loss", from a log that lies in the run.
  Scores scores(const std::string& log, const RunOptions& options = {}) {
    context.fs->write("/run/metrics.csv", log, true);
    scored = listing;
    add_scores_from_found_logs(*context.fs, "/run", options, scored);
    Scores values;
    for (const Entry& entry : scored.entries)
      values.push_back(entry.metrics.contains("val_loss") ? entry.metrics.at("val_loss") : kNone);
    return values;
  }

  /// What is asked in the place of giving any score.
  std::string question(const std::string& log) {
    EXPECT_EQ(scores(log), Scores(listing.entries.size(), kNone));
    return scored.unmatched["val_loss"];
  }

  Listing listing{.folder = "/run"};
  Listing scored;
};

TEST_F(ScoreMatching, ASaveCounterIsNeverComparedWithSteps) {
  add_saves(Counts::kSaves, {10, 20, 30});
  EXPECT_EQ(scores(rows("step", 10, 300, 10)), (Scores{100, 200, 300}));
  EXPECT_PRED2(contains, question(rows("step", 1, 300)), "logged 300 times");
  EXPECT_PRED2(contains, question(rows("step", 10, 30, 10)), "logged 3 times");
}

TEST_F(ScoreMatching, ASaveCounterPairsWithEpochsOneToOne) {
  add_saves(Counts::kSaves, {2, 3});
  EXPECT_EQ(scores(rows("epoch", 0, 2)), (Scores{1, 2}));
  EXPECT_EQ(scores(rows("epoch", 1, 3)), (Scores{2, 3}));
  EXPECT_PRED2(contains, question(rows("epoch", 0, 5)), "--epoch-offset");
  EXPECT_EQ(scores(rows("epoch", 0, 5), {.epoch_offset = 1}), (Scores{1, 2}));
}

TEST_F(ScoreMatching, ALogThatAnnouncesEachSaveMayBeAheadOfThem) {
  add_saves(Counts::kSaves, {1, 2});
  std::string log;
  for (int epoch = 0; epoch < 5; ++epoch) log += text("epoch: {0} val_loss: {0}\nsaving model in :run/ckpt\n", epoch);
  EXPECT_EQ(scores(log), (Scores{0, 1}));
}

TEST_F(ScoreMatching, ALoggedStepIsUsedAsItIs) {
  add_saves(Counts::kSaves, {1, 2});
  listing.entries[0].logged_step = 15;
  listing.entries[1].logged_step = 31;
  EXPECT_EQ(scores(rows("step", 0, 40)), (Scores{15, 31}));
  EXPECT_EQ(scores(rows("step", 16, 32, 16)), (Scores{16, 32}));
  // Here the log's "step" counts evaluations.
  EXPECT_EQ(scores(rows("step", 1, 2)), (Scores{1, 2}));
}

TEST_F(ScoreMatching, EpochsDecideWhereTheyContradictTheSteps) {
  add_saves(Counts::kSteps, {10, 20, 30});
  for (int epoch = 0; epoch < 3; ++epoch) {
    listing.entries[epoch].epoch = epoch;
    listing.entries[epoch].logged_step = listing.entries[epoch].step - 1;
  }
  const std::string log = "epoch,step,val_loss\n0,4,7\n1,9,8\n2,14,9\n";
  EXPECT_EQ(scores(log), (Scores{7, 8, 9}));
  listing.entries.erase(listing.entries.begin());
  EXPECT_EQ(scores(log), (Scores{8, 9}));
}

TEST_F(ScoreMatching, ALoggedEpochNeedsNoGuessAndYieldsToTheOption) {
  add_saves(Counts::kUnknown, {3, 4});
  EXPECT_PRED2(contains, question(rows("epoch", 0, 6)), "--epoch-offset");
  for (Entry& entry : listing.entries) entry.logged_epoch = entry.step;
  EXPECT_EQ(scores(rows("epoch", 0, 6)), (Scores{3, 4}));
  EXPECT_EQ(scores(rows("epoch", 0, 6), {.epoch_offset = 1}), (Scores{2, 3}));
  EXPECT_PRED2(contains, question(rows("step", 1, 600)), "--epoch-offset");
}

TEST_F(ScoreMatching, AValidationsStepMayBeItsEpoch) {
  add_saves(Counts::kEpochs, {2, 4});
  for (Entry& entry : listing.entries) entry.logged_epoch = entry.step;
  std::string log = "epoch,step,loss,val_loss\n";
  for (int epoch = 2; epoch <= 20; epoch += 2) log += text("{0},{1},1,\n,{0},,{0}\n", epoch, 50 * epoch);
  EXPECT_EQ(scores(log), (Scores{2, 4}));
}

TEST_F(ScoreMatching, NumbersOfUnknownMeaningMustBeBorneOut) {
  std::vector<std::int64_t> one_to_sixty(60);
  std::iota(one_to_sixty.begin(), one_to_sixty.end(), 1);
  add_saves(Counts::kUnknown, one_to_sixty);
  EXPECT_PRED2(contains, question(rows("step", 1, 600)), "--epoch-offset 0");
  EXPECT_PRED2(contains, question(rows("step", 10, 600, 10)), "--epoch-offset 0");
  EXPECT_FALSE(scored.training.numbers_count_time);

  listing.entries.clear();
  add_saves(Counts::kUnknown, {30, 60, 90});
  EXPECT_PRED2(contains, question(rows("step", 10, 9000, 10)), "--epoch-offset 0");
  EXPECT_EQ(scores(rows("step", 10, 9000, 10), {.epoch_offset = 0}), (Scores{30, 60, 90}));
  EXPECT_EQ(scores(rows("step", 10, 110, 10)), (Scores{30, 60, 90}));
  EXPECT_EQ(scores(rows("step", 30, 90, 30)), (Scores{30, 60, 90}));
  EXPECT_TRUE(scored.training.numbers_count_time);
}

TEST_F(ScoreMatching, OnlyTheEvaluationThatClosesATrainingIsOneStepLate) {
  add_saves(Counts::kSteps, {49, 99});
  EXPECT_EQ(scores("step,loss,val_loss\n49,1,7\n99,1,\n100,,8\n"), (Scores{7, 8}));
  EXPECT_EQ(scores("step,loss,val_loss\n49,1,7\n99,1,\n100,1,8\n"), (Scores{7, kNone}));
}

TEST_F(ScoreMatching, OwnScoresWinAndLeftoversGetNone) {
  add_saves(Counts::kSteps, {10, 20, 30, 40});
  listing.entries[0].metrics["val_loss"] = 10.01;
  listing.entries[2].state = State::kAbandoned;
  listing.entries[3].state = State::kLeftover;
  EXPECT_EQ(scores(rows("step", 10, 40, 10)), (Scores{10.01, 20, kNone, kNone}));
  EXPECT_EQ(scores("checkpoint,val_loss\nsave-20,2\nsave-40,4\n"), (Scores{10.01, 2, kNone, kNone}));
}

TEST_F(ScoreMatching, RowsThatArePrintedAgainAreNoTraining) {
  add_saves(Counts::kSteps, {10, 20, 30});
  const std::string log = "step,val_loss\n10,1\n20,2\n30,3\n10,4\n20,5\n10,1\n20,2\n30,3\n";
  EXPECT_PRED2(contains, question(log), "2 trainings");
  EXPECT_EQ(scores(log, {.training = 2}), (Scores{4, 5, kNone}));
}

TEST_F(ScoreMatching, AMetricThatOnlySharesItsNameFillsNoGaps) {
  add_saves(Counts::kSteps, {10, 20});
  listing.entries[0].metrics["val_loss"] = 0.5;
  EXPECT_EQ(scores(rows("step", 10, 20, 10)), (Scores{0.5, kNone}));
}

TEST_F(ScoreMatching, ValidationThatMeetsNoSaveIsReported) {
  add_saves(Counts::kSteps, {10, 20});
  EXPECT_EQ(scores(rows("step", 7, 21, 7)), (Scores{kNone, kNone}));
  ASSERT_EQ(scored.unreadable_logs.size(), 1);
  EXPECT_PRED2(contains, scored.unreadable_logs[0], "no \"val_loss\" in it belongs");
}

TEST(Metrics, CountersMeasureNoQuality) {
  for (const char* name : {"global_step", "save_counter", "tokens_seen", "batch", "lr", "eval_runtime"})
    EXPECT_FALSE(measures_quality(name)) << name;
  for (const char* name : {"batch_loss", "val_loss_epoch", "val", "fitness"})
    EXPECT_TRUE(measures_quality(name)) << name;
}

TEST(Metrics, NamesTellTheDirection) {
  for (const char* name : {"loss", "val_loss", "AverageLoss", "eval/WER", "valid.cer_ctc", "ppl", "error_rate",
                           "top1_error", "mean_squared_error"})
    EXPECT_EQ(mode_from_name(name), Mode::kMin) << name;
  for (const char* name :
       {"Accuracy", "CTCAccuracy", "valid.acc", "eval_f1", "bleu", "rougeL", "mIoU", "acc1", "eval_top1", "bbox/AP"})
    EXPECT_EQ(mode_from_name(name), Mode::kMax) << name;
  for (const char* name :
       {"eval_samples_per_second", "score", "layer", "power", "neg_loss", "loss_scale", "accuracy_error"})
    EXPECT_FALSE(mode_from_name(name)) << name;
}

}  // namespace
}  // namespace tensorkeep::testing
