#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "tensorkeep/core/observer.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// The cores that this process may use, up to 8: beyond that, storage and memory are the limit.
std::size_t core_count();

/// Runs `job(index, worker)` for each index below `count`, starting them in order, on up to `workers` threads.
/// Worker 0 is the calling thread. After a job throws no more start, and the lowest index's exception is rethrown.
/// No thread outlives the call, so a fork finds nothing to repair.
void parallel_for(std::size_t count, std::size_t workers, const std::function<void(std::size_t, std::size_t)>& job);

/// Something to be gone through in ranges: a Source, or several side by side.
struct Workload {
  std::uint64_t bytes = 0;
  Access access = Access::kAny;
};

/// Calls `job(index, offset, size)` for ranges that cover each workload, on all cores. Offsets are multiples of 1 MiB.
/// A workload that must be read in order gets its calls in order, on one thread.
void for_each_range(const std::vector<Workload>& workloads, const Observer& observer,
                    const std::function<void(std::size_t, std::uint64_t, std::size_t)>& job);

struct ReadRequest {
  SourcePtr source;
  ByteSpan out;
};

/// Fills each buffer with the whole of its Source, on all cores, then verifies the Sources.
void read_in_parallel(const std::vector<ReadRequest>& requests, const Observer& observer);

}  // namespace tensorkeep
