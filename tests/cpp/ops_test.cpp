#include <cmath>

#include "ops/names.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

std::vector<float> mean_of(const std::vector<std::vector<float>>& inputs, std::vector<double> weights = {},
                           const std::string& name = "w") {
  std::vector<Checkpoint> checkpoints;
  checkpoints.reserve(inputs.size());
  for (const auto& values : inputs)
    checkpoints.push_back(checkpoint_of({floats(name, values)}, text("input{}", checkpoints.size())));
  return mean(checkpoints, {std::move(weights)}).at(name).values<float>();
}

TEST(Mean, IsTheFloat64SumDividedAndRoundedOnce) {
  std::mt19937 random(6);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 12; ++trial) {
    std::vector<std::vector<float>> inputs(1 + random() % 7, std::vector<float>(1 + random() % 80'000));
    std::vector<double> weights;
    std::vector<double> sums(inputs[0].size());
    double total = 0;
    for (auto& input : inputs) {
      weights.push_back(trial % 2 ? normal(random) : 1);
      total += weights.back();
      for (std::size_t i = 0; i < input.size(); ++i) sums[i] += weights.back() * (input[i] = normal(random));
    }
    std::vector<float> expected;
    expected.reserve(sums.size());
    for (const double sum : sums) expected.push_back(static_cast<float>(sum / total));
    ASSERT_EQ(mean_of(inputs, weights), expected);
  }
}

TEST(Mean, SharedMasksPassAndOtherNonFiniteValuesAreNamed) {
  const float inf = HUGE_VALF;
  EXPECT_EQ(mean_of({{-inf, 1}, {-inf, 2}}, {2, -1}), (std::vector<float>{-inf, 0}));
  EXPECT_TRUE(throws([] { mean_of({{1, 1}, {1, NAN}, {1, 1}}); }, {"input1", "\"w\"", "NaN", "element 1"}));
  EXPECT_TRUE(throws([&] { mean_of({{-inf}, {0}}); }, {"input0", "infinity"}));
  EXPECT_TRUE(throws([&] { mean_of({{-inf}, {inf}}); }, {"input1", "infinity"}));
  EXPECT_TRUE(throws([] { mean_of({{3e38F}, {-3e38F}}, {2, -1}); }, {"too large for float32"}));
}

TEST(Mean, NegativeWeightsMayNotMakeAVarianceNegative) {
  EXPECT_EQ(mean_of({{1}, {3}}, {2, -1}, "bn.running_mean")[0], -1);
  EXPECT_TRUE(throws([] { mean_of({{1}, {3}}, {2, -1}, "bn.running_var"); }, {"input1", "bn.running_var", "negative"}));
  EXPECT_TRUE(throws([] { mean_of({{1}, {3}}, {1, -1}); }, {"sum to zero"}));
}

TEST(Mean, InputsMustMatchByName) {
  const Checkpoint a = checkpoint_of({floats("x", {1}), floats("y", {10})}, "a");
  EXPECT_EQ(mean({a, checkpoint_of({floats("y", {30}), floats("x", {3})})}, {}).at("x").values<float>()[0], 2);
  EXPECT_TRUE(
      throws<MismatchError>([&] { mean({a, checkpoint_of({floats("x", {1})}, "b")}, {}); }, {"b: lacks \"y\""}));
  EXPECT_TRUE(throws<MismatchError>([&] { mean({a, checkpoint_of({floats("x", {1}), floats("y", {1, 2})}, "b")}, {}); },
                                    {"[2]", "[1]"}));
  const Checkpoint counters = checkpoint_of({tensor_of<int>("n", DType::kInt32, {1}, {1})});
  EXPECT_TRUE(throws([&] { mean({counters, counters}, {}); }, {"nothing to average"}));
}

TEST(Names, WrappersAreStrippedOnlyWhereTheyWrap) {
  const struct {
    const char* name;
    const char* want;
  } cases[] = {
      {"module._orig_mod.fc.weight", "fc.weight"},
      {"submodule.fc.weight", "submodule.fc.weight"},
      {"block.module.weight", "block.module.weight"},
      {"state_dict/module.a._orig_mod.b", "state_dict/a.b"},
      {"module", "module"},
  };
  for (const auto& c : cases) EXPECT_EQ(without_wrappers(c.name), c.want);
}

TEST(Names, TheLikelyRenameIsTheOneThatPairsMost) {
  using Rename = std::pair<std::string, std::string>;
  EXPECT_EQ(likely_rename({"backbone.a.weight", "backbone.b.weight"}, {"encoder.a.weight", "encoder.b.weight"}),
            Rename("backbone.", "encoder."));
  EXPECT_EQ(likely_rename({"a.weight", "b.bias"}, {"net.a.weight", "net.b.bias"}), Rename("", "net."));
  EXPECT_FALSE(likely_rename({"a.weight", "b.bias"}, {"gamma", "delta"}));
}

TEST(Select, RenamesWithGroupsAndRefusesCollisions) {
  const Checkpoint checkpoint = checkpoint_of({floats("layer1.w", {1}), floats("layer2.w", {2})});
  for (const char* replacement : {"block.\\1", "block.$1", "block.\\g<n>"}) {
    EXPECT_EQ(select(checkpoint, {.rename = {{"layer(?P<n>\\d)", replacement}}}).tensors[1].name, "block.2.w");
  }
  EXPECT_TRUE(throws([&] { select(checkpoint, {.rename = {{"layer\\d", "x"}}}); }, {"would both be named \"x.w\""}));
  EXPECT_TRUE(throws([&] { select(checkpoint, {.keep = {"w"}}); }, {"no tensor is left"}));
}

}  // namespace
}  // namespace tensorkeep::testing
