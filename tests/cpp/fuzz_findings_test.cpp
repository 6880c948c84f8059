#include "../fuzz/targets.h"
#include "support.h"
#include "tensorkeep/io/paths.h"

namespace tensorkeep::testing {
namespace {

/// Each file under tests/fuzz/findings once crashed or hung the target that its folder names.
TEST(FuzzFindings, GiveAnAnswerOrAnError) {
  const auto fs = local_file_system();
  int replayed = 0;
  for (const std::string& target : fs->list(TENSORKEEP_FUZZ_FINDINGS)) {
    const std::string folder = join_path(TENSORKEEP_FUZZ_FINDINGS, target);
    for (const std::string& name : fs->list(folder)) {
      EXPECT_NO_THROW(fuzz::run(target, fs->read(join_path(folder, name)))) << target << "/" << name;
      ++replayed;
    }
  }
  EXPECT_GT(replayed, 0);
}

}  // namespace
}  // namespace tensorkeep::testing
