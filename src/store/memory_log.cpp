#include "store/memory_log.h"

#include <algorithm>
#include <span>

#include "io/paths.h"
#include "store/journal.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::string journal_folder(const std::string& folder) { return join_path(folder, ".tensorkeep-memory"); }

constexpr std::size_t kStretches = 4;

/// Cuts the last samples into stretches of `length`. If the lowest of each is higher than in the one before, gives
/// the gain an epoch; else 0. Noise can do that too, so the last must also lie above all of the first two.
std::uint64_t growth_over_stretches(std::span<const std::uint64_t> resident, std::size_t length) {
  constexpr std::uint64_t kWorthNoting = std::uint64_t{1} << 20;
  const auto recent = resident.last(kStretches * length);
  std::vector<std::uint64_t> floors;
  for (std::size_t i = 0; i < kStretches; ++i) {
    floors.push_back(std::ranges::min(recent.subspan(i * length, length)));
    if (i > 0 && floors[i] < floors[i - 1] + kWorthNoting) return 0;
  }
  if (floors.back() <= std::ranges::max(recent.first(recent.size() - 2 * length))) return 0;
  return (floors.back() - floors.front()) / ((kStretches - 1) * length);
}

}  // namespace

void record_memory(FileSystem& fs, const std::string& folder, const MemorySample& sample) {
  Journal journal(fs, journal_folder(folder), [](const Journal::Record&) {});
  journal.refresh();
  journal.append([&] {
    return Journal::Record{"memory", std::to_string(sample.epoch), std::to_string(sample.resident),
                           std::to_string(sample.peak), sample.growth};
  });
}

std::vector<MemorySample> read_memory(FileSystem& fs, const std::string& folder) {
  std::vector<MemorySample> samples;
  Journal(fs, journal_folder(folder), [&](const Journal::Record& record) {
    if (record.size() < 5) return;
    const auto bytes = [&](std::size_t at) { return static_cast<std::uint64_t>(parse_int(record[at]).value_or(0)); };
    const MemorySample sample{parse_int(record[1]).value_or(0), bytes(2), bytes(3), record[4]};
    // A resumed training repeats epochs.
    while (!samples.empty() && samples.back().epoch >= sample.epoch) samples.pop_back();
    samples.push_back(sample);
  }).refresh();
  return samples;
}

std::optional<SteadyGrowth> steady_growth(const std::vector<std::uint64_t>& resident) {
  constexpr std::size_t kLongestStretch = 50;
  for (std::size_t length = 1; length <= std::min(resident.size() / kStretches, kLongestStretch); ++length) {
    const std::uint64_t growth = growth_over_stretches(resident, length);
    if (growth == 0) continue;
    std::size_t sample = resident.size() - 1;
    while (sample > 1 && resident[sample] < resident[sample - 1] + growth / 2) --sample;
    return SteadyGrowth{growth, sample};
  }
  return std::nullopt;
}

}  // namespace tensorkeep
