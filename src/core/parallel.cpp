#include "tensorkeep/core/parallel.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/platform.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kRangeBytes = std::size_t{4} << 20;

}  // namespace

std::size_t core_count() { return static_cast<std::size_t>(std::clamp(platform::allowed_cores().value_or(8), 1, 8)); }

void parallel_for(std::size_t count, std::size_t workers, const std::function<void(std::size_t, std::size_t)>& job) {
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  std::size_t failed_index = count;
  const auto work = [&](std::size_t worker) {
    for (std::size_t index = 0; (index = next++) < count;) {
      try {
        job(index, worker);
      } catch (...) {
        next = count;
        const std::scoped_lock lock(mutex);
        if (index < failed_index) failure = std::current_exception();
        failed_index = std::min(failed_index, index);
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    try {
      for (std::size_t worker = 1; worker < std::min(workers, count); ++worker) threads.emplace_back(work, worker);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same work.
    }
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_range(const std::vector<Workload>& workloads, const Observer& observer,
                    const std::function<void(std::size_t, std::uint64_t, std::size_t)>& job) {
  struct Share {
    std::size_t index;
    std::uint64_t offset;
    std::uint64_t size;
  };
  std::vector<Share> shares;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < workloads.size(); ++i) {
    const Workload& workload = workloads[i];
    total += workload.bytes;
    for_each_block(workload.bytes, workload.access == Access::kInOrder ? workload.bytes : kRangeBytes,
                   [&](std::uint64_t offset, std::size_t size) { shares.push_back({i, offset, size}); });
  }
  std::atomic<std::uint64_t> done = 0;
  const std::size_t workers = std::min<std::uint64_t>(core_count(), 1 + total / kRangeBytes);
  parallel_for(shares.size(), workers, [&](std::size_t i, std::size_t worker) {
    for_each_block(shares[i].size, kRangeBytes, [&](std::uint64_t offset, std::size_t size) {
      job(shares[i].index, shares[i].offset + offset, size);
      done += size;
      if (worker == 0) observer.progress(done, total);
    });
  });
}

void read_in_parallel(const std::vector<ReadRequest>& requests, const Observer& observer) {
  std::vector<Workload> workloads;
  workloads.reserve(requests.size());
  for (const ReadRequest& request : requests) workloads.push_back({request.out.size(), request.source->access()});
  for_each_range(workloads, observer, [&](std::size_t i, std::uint64_t offset, std::size_t size) {
    requests[i].source->read(offset, requests[i].out.subspan(offset, size));
  });
  for (const ReadRequest& request : requests) request.source->verify();
}

}  // namespace tensorkeep
