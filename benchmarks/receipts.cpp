// What rank 0 spends on a step of many ranks, and what opening it costs. The ranks are simulated, one after another:
// each holds one row of 148 tensors. Usage: tensorkeep-receipts FOLDER [RANKS]

#include <chrono>
#include <cstdio>

#include "containers/json.h"
#include "io/scratch_folder.h"
#include "runs/run_writer.h"
#include "store/shares.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tensorkeep.h"

namespace tensorkeep {
namespace {

template <class Action>
auto timed(const char* what, const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  auto result = action();
  std::printf("%s: %.2f s\n", what, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return result;
}

std::vector<Value> parsed(const std::vector<std::string>& messages) {
  std::vector<Value> values(messages.size());
  std::ranges::transform(messages, values.begin(), parse_json);
  return values;
}

void measure(const std::string& folder, int ranks) {
  const Context context;
  const ScratchFolder scratch(*context.fs, join_path(folder, "receipts"));
  const auto state_of = [&](int rank) {
    Checkpoint state;
    for (int i = 0; i < 148; ++i)
      state.tensors.push_back({.name = text("layer{}.weight", i),
                               .shape = {1, 16},
                               .source = repeated_source("1234", 64),
                               .placement = Placement{{ranks, 16}, {rank, 0}}});
    return state;
  };
  std::vector<std::string> messages(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    ContentHashes hashes;
    messages[rank] = to_json(inventory_of(state_of(rank), rank, hashes));
  }
  Writers writers;
  const Value plan = timed("sharing out", [&] { return plan_shares(parsed(messages), writers); });
  RunWriter writer(context.fs, scratch.path_of("run"), {});
  const std::string attempt = writer.begin(1, {}, {}).attempt;
  for (int rank = 0; rank < ranks; ++rank) {
    StepWriter step_writer(context.fs, scratch.path_of("run"), rank);
    messages[rank] = to_json(step_writer.write(attempt, {share_of(state_of(rank), rank, plan)}, {}, {}));
  }
  timed("committing", [&] { return writer.commit(attempt, 1, parsed(messages), {}, {}); });
  timed("opening", [&] { return open(scratch.path_of("run")); });
}

}  // namespace
}  // namespace tensorkeep

int main(int argc, char** argv) try {
  tensorkeep::measure(argc > 1 ? argv[1] : ".", argc > 2 ? std::stoi(argv[2]) : 1024);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
