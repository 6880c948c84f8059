#include <atomic>

#include "support.h"

namespace tensorkeep::testing {
namespace {

using Output = OnDisk;

TEST_F(Output, RandomCheckpointsSurviveEveryFormat) {
  std::mt19937 random(7);
  constexpr DType kTypes[] = {DType::kUInt8,   DType::kInt16,   DType::kInt64,    DType::kFloat16,
                              DType::kFloat32, DType::kFloat64, DType::kComplex64};
  for (int trial = 0; trial < 10; ++trial) {
    Checkpoint original;
    for (std::size_t count = 1 + random() % 12; count > 0; --count) {
      Tensor tensor{.name = text("group {}/é{}", random() % 3, count),
                    .dtype = kTypes[random() % std::size(kTypes)],
                    .shape = Shape(random() % 4)};
      for (std::int64_t& size : tensor.shape) size = static_cast<std::int64_t>(random() % 6);
      // Once, large enough that tensors straddle the parts that threads write.
      if (trial == 0 && count % 4 == 1) tensor.shape = {400'001};
      tensor.source = memory_source(random_bytes(random, byte_size(tensor.dtype, tensor.shape)));
      original.tensors.push_back(tensor);
    }
    for (const char* name : {"/a.safetensors", "/a.pt", "/a.index", "/a.npz", "/a.msgpack"}) {
      const Checkpoint copy = open(save(original, name, {.force = true}, context), context);
      ASSERT_EQ(copy.tensors.size(), original.tensors.size()) << name;
      for (const Tensor& tensor : original.tensors) {
        const Tensor& read = copy.at(tensor.name);
        ASSERT_TRUE(read.dtype == tensor.dtype && read.shape == tensor.shape &&
                    read_all(*read.source) == read_all(*tensor.source))
            << name << tensor.name;
      }
    }
  }
}

TEST_F(Output, ACrashAtAnyCallLeavesTheOldFileOrTheNew) {
  save(state_at(1), "/m.pt", {}, context);
  std::vector<std::shared_ptr<SimulatedDisk>> crashes;
  std::mt19937 luck(8);
  disk->fault = [&](std::string_view, const std::string&) {
    crashes.insert(crashes.end(), {disk->after_crash(), disk->after_crash(&luck)});
    return 0;
  };
  save(state_at(2), "/m.pt", {.force = true}, context);
  use(disk->after_crash());
  EXPECT_EQ(value_at("/m.pt"), 2);
  for (const auto& crashed : crashes) {
    use(crashed);
    const float value = value_at("/m.pt");
    EXPECT_TRUE(value == 1 || value == 2);
  }
}

TEST_F(Output, ReplacedShardsNeverOpenAsAMixture) {
  const auto pair_at = [](float value) { return checkpoint_of({floats("w", {value}), floats("x", {value})}); };
  save(pair_at(1), "/m/model.safetensors", {.shard_size = 4}, context);
  std::vector<std::shared_ptr<SimulatedDisk>> crashes;
  disk->fault = [&](std::string_view, const std::string&) { return crashes.push_back(disk->after_crash()), 0; };
  save(pair_at(2), "/m/model.safetensors", {.force = true, .shard_size = 4}, context);
  for (const auto& crashed : crashes) {
    use(crashed);
    if (!context.fs->exists("/m/model.safetensors.index.json")) continue;
    const Checkpoint found = open("/m", context);
    EXPECT_EQ(found.at("w").values<float>(), found.at("x").values<float>());
  }
}

TEST_F(Output, AFullDiskNamesTheCauseAndLeavesNothing) {
  const Checkpoint large = checkpoint_of({floats("w", std::vector<float>(3'000'000))});
  for (const char* name : {"/new/m.pt", "/new/m.index", "/new/m.safetensors"}) {
    std::atomic<int> writes = 0;
    disk->fault = [&](std::string_view call, const std::string&) {
      return call == "pwrite" && ++writes > 1 ? ENOSPC : 0;
    };
    EXPECT_TRUE(throws<IoError>([&] { save(large, name, {}, context); }, {"/new/m.", "No space left"}));
    EXPECT_FALSE(context.fs->exists("/new"));
  }
}

TEST_F(Output, AnInputThatChangesWhileItIsReadIsAnError) {
  save(state_at(1), "/in.safetensors", {}, context);
  const Checkpoint input = open("/in.safetensors", context);
  disk->pwrite(disk->open("/in.safetensors", 0), bytes_of("x"), 100);
  EXPECT_TRUE(throws([&] { save(input, "/out.pt", {}, context); }, {"/in.safetensors", "changed while"}));
  EXPECT_EQ(disk->all_files(), std::vector<std::string>{"/in.safetensors"});
}

TEST_F(Output, CancellingLeavesNothing) {
  context.on_progress = [](std::uint64_t, std::uint64_t) { throw Error("cancelled"); };
  EXPECT_TRUE(throws([&] { save(state_at(1), "/out.pt", {}, context); }, {"cancelled"}));
  EXPECT_TRUE(disk->all_files().empty());
}

}  // namespace
}  // namespace tensorkeep::testing
