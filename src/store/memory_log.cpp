#include "store/memory_log.h"

#include "io/paths.h"
#include "store/journal.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::string journal_folder(const std::string& folder) { return join_path(folder, ".tensorkeep-memory"); }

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

std::uint64_t steady_growth(const std::vector<std::uint64_t>& resident) {
  constexpr std::size_t kEpochs = 3;
  constexpr std::uint64_t kWorthNoting = std::uint64_t{1} << 20;
  if (resident.size() <= kEpochs) return 0;
  for (std::size_t i = resident.size() - kEpochs; i < resident.size(); ++i) {
    if (resident[i] < resident[i - 1] + kWorthNoting) return 0;
  }
  return (resident.back() - resident[resident.size() - 1 - kEpochs]) / kEpochs;
}

}  // namespace tensorkeep
