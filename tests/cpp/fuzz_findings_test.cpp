#include "../fuzz/targets.h"
#include "io/paths.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

/// Each file under tests/fuzz/findings once crashed or hung the target that its folder names.
TEST(FuzzTargets, GiveAnAnswerOrAnErrorForNoiseAndForEarlierFindings) {
  const auto fs = local_file_system();
  std::mt19937 random(0);
  for (const std::string_view target :
       words_of("safetensors npz flax gguf onnx graph graph_text torch_files pickle tf_checkpoint json_formats "
                "keras_config logs run_folder search_files orbax torch_pieces sb3")) {
    for (std::size_t size = 0; size < 100; size += 9)
      EXPECT_NO_THROW(fuzz::run(target, random_bytes(random, size))) << target << " " << size;
    const std::string folder = join_path(TENSORKEEP_FUZZ_FINDINGS, target);
    for (const std::string& name : fs->list(folder))
      EXPECT_NO_THROW(fuzz::run(target, fs->read(join_path(folder, name)))) << target << "/" << name;
  }
}

}  // namespace
}  // namespace tensorkeep::testing
