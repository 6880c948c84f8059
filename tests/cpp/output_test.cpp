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

Checkpoint three_at(float value) {
  return checkpoint_of({floats("w", {value}), floats("x", {value}), floats("y", {value})});
}

TEST_F(Output, ACrashOrAnErrorAtAnyCallLeavesAllOfTheOldFilesOrAllOfTheNew) {
  const struct {
    const char* path;
    std::optional<std::uint64_t> old_shards, new_shards;
  } cases[] = {{"/m/", 4, 4},     {"/m/", 4, 8},  {"/m/", 8, std::nullopt}, {"/m/", std::nullopt, 4},
               {"/m/ckpt.index"}, {"./m//", 4, 4}};
  std::mt19937 luck(13);
  for (const auto& c : cases) {
    use(std::make_shared<SimulatedDisk>());
    const std::string format = std::string_view(c.path).ends_with('/') ? "safetensors" : "tf";
    save(three_at(1), c.path, {.format = format, .shard_size = c.old_shards}, context);
    const auto before = disk;
    const auto replace = [&](float value) {
      save(three_at(value), c.path, {.format = format, .force = true, .shard_size = c.new_shards}, context);
    };
    std::vector<std::shared_ptr<SimulatedDisk>> moments;
    for (int failing = 0, calls = 0; failing <= calls; ++failing) {
      use(before->after_crash());
      disk->faults_take_effect = failing % 2 == 0;
      calls = 0;
      disk->fault = [&](std::string_view call, const std::string&) {
        if (call == "stat" || call == "list" || call == "open") return 0;
        if (failing == 0) moments.insert(moments.end(), {disk->after_crash(), disk->after_crash(&luck)});
        return ++calls == failing ? EIO : 0;
      };
      const bool has_failed = throws([&] { replace(2); }, {});
      disk->fault = {};
      moments.push_back(disk);
      use(disk->after_crash());
      ASSERT_TRUE(has_failed || value_at(c.path) == 2);
      if (calls < failing) break;
      calls = failing + 1;
    }
    for (std::size_t i = 0; i < moments.size(); i += kStride) {
      use(moments[i]);
      ASSERT_TRUE(verify(c.path, context)["ok"].truthy());
      const Checkpoint found = open(c.path, context);
      ASSERT_EQ(found.tensors.size(), 3U);
      for (const Tensor& tensor : found.tensors) ASSERT_EQ(tensor.values<float>(), found.at("w").values<float>());
      replace(3);
      ASSERT_EQ(value_at(c.path), 3);
    }
  }
}

TEST_F(Output, WithoutLinksEveryCrashLeavesTheOldOrTheNewAndTheNextWriteTidiesUp) {
  const struct {
    const char* path;
    std::optional<std::uint64_t> old_shards, new_shards;
  } cases[] = {{"/m/", 4, 4}, {"/m/", 4, 8}, {"/m/", 8, std::nullopt}, {"/m/", std::nullopt, 4}, {"/m/ckpt.index"}};
  const auto without_links = [](std::string_view call, const std::string&) { return call == "link" ? EPERM : 0; };
  std::mt19937 luck(1);
  for (const auto& c : cases) {
    use(std::make_shared<SimulatedDisk>());
    const std::string format = std::string_view(c.path).ends_with('/') ? "safetensors" : "tf";
    // Gives the moments at which it might have crashed.
    const auto replace = [&](float value, std::optional<std::uint64_t> shards) {
      std::vector<std::shared_ptr<SimulatedDisk>> moments;
      disk->fault = [&](std::string_view call, const std::string& path) {
        if (call == "rename" || call == "remove") moments.push_back(disk->after_crash(&luck));
        return without_links(call, path);
      };
      save(three_at(value), c.path, {.format = format, .force = true, .shard_size = shards}, context);
      disk->fault = {};
      EXPECT_EQ(value_at(c.path), value);
      for (const std::string& file : disk->all_files()) EXPECT_FALSE(contains(file, ".tk-previous")) << file;
      return moments;
    };
    const auto expect_whole = [&] {
      const Checkpoint found = open(c.path, context);
      ASSERT_EQ(found.tensors.size(), 3U);
      for (const Tensor& tensor : found.tensors) ASSERT_EQ(tensor.values<float>(), found.at("w").values<float>());
    };
    replace(1, c.old_shards);
    const auto moments = replace(2, c.new_shards);
    for (std::size_t i = 0; i < moments.size(); i += kStride) {
      use(moments[i]);
      expect_whole();
      for (const auto& second_crash : replace(3, c.old_shards)) {
        use(second_crash);
        expect_whole();
      }
    }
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
