#include "support.h"
#include "tensorkeep/ops/parts.h"

namespace tensorkeep::testing {
namespace {

using TensorNames = std::vector<std::string>;

Tensor with_role(Tensor tensor, Role role) {
  tensor.role = role;
  return tensor;
}

TEST(CheckpointBuiltByHand, HasItsCodesRefused) {
  const Checkpoint codes = checkpoint_of({floats("fc.weight", {1, 2}), floats("fc.weight.absmax", {1})});
  EXPECT_TRUE(throws([&] { mean({codes, codes}, {}); }, {"fc.weight", "bitsandbytes"}));
  EXPECT_TRUE(throws([&] { cast(codes, DType::kFloat16); }, {"fc.weight", "bitsandbytes"}));
}

TEST(CheckpointBuiltByHand, IsExaminedAgainOnceItGainsATensor) {
  Checkpoint checkpoint = cast(checkpoint_of({floats("fc.weight", {1, 2})}), DType::kFloat32);
  EXPECT_EQ(empty_weights(checkpoint), TensorNames());
  checkpoint.tensors.push_back(floats("head.weight", {}));
  EXPECT_EQ(empty_weights(checkpoint), TensorNames{"head.weight"});
}

TEST(CheckpointBuiltByHand, KeepsItsRolesAndItsUnitVectors) {
  const auto input = [](float x, float y) {
    return checkpoint_of({floats("weight_orig", {x, y}), floats("weight_u", {x, y}),
                          with_role(floats("moment", {x, y}), Role::kOptimizer)});
  };
  const Checkpoint result = mean({input(1, 0), input(0, 1)}, {.weights = {3, 4}});
  EXPECT_EQ(result.at("weight_u").values<float>(), (std::vector<float>{0.6F, 0.8F}));
  EXPECT_EQ(result.at("moment").values<float>(), (std::vector<float>{1, 0}));
  EXPECT_EQ(parts_in(result), TensorNames());
}

class WithConstant final : public Origin {
 public:
  explicit WithConstant(float value) : value_(value) {}
  std::string summary() const override { return ""; }
  std::vector<Tensor> constants() const override { return {floats("scale", {value_}), floats("one", {1})}; }

 private:
  float value_;
};

TEST(DifferingButNotAveraged, NamesRecordsTablesAndConstantsButNoCountersOrMoments) {
  const auto input = [](int number) {
    const auto value = static_cast<float>(number);
    Checkpoint checkpoint = checkpoint_of({
        floats("w", {value}),
        with_role(floats("centers", {0, value}), Role::kOther),
        with_role(floats("same", {7}), Role::kOther),
        with_role(floats("moment", {value}), Role::kOptimizer),
        with_role(tensor_of<int>("random", DType::kInt32, {2}, {number, 0}), Role::kOther),
        tensor_of<int>("permutation", DType::kInt32, {2}, {number, 0}),
        tensor_of<int>("num_batches_tracked", DType::kInt32, {}, {number}),
    });
    checkpoint.origin = std::make_shared<WithConstant>(value);
    return checkpoint;
  };
  EXPECT_EQ(differing_but_not_averaged({input(1), input(2), input(2)}, 2),
            (TensorNames{"centers", "permutation", "scale"}));
  EXPECT_EQ(differing_but_not_averaged({input(2), input(2)}, 1), TensorNames());
}

}  // namespace
}  // namespace tensorkeep::testing
