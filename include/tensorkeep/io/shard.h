#pragma once

#include <string>

namespace tensorkeep {

/// This process's share of a job that `count` processes do together.
struct Shard {
  std::size_t index = 0;
  std::size_t count = 1;

  /// From "R/N"; or, for "auto", from the variables that torchrun, MPI, Horovod or srun set. Empty is all of it.
  static Shard parse(const std::string& spelled);
  /// Whether a launcher gave this very process its rank. An evaluator that only inherits its trainer's has no fellows.
  static bool is_one_of_many();
};

}  // namespace tensorkeep
