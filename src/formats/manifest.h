#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "conventions/roles.h"
#include "formats/format.h"
#include "formats/step_names.h"
#include "tensorkeep/facts/ranking.h"

// One step of our own run directory: safetensors files, and a manifest. docs/run-format.md describes it.

namespace tensorkeep {

inline constexpr std::int64_t kStepVersion = 2;
inline constexpr std::uint64_t kChecksumBlock = std::uint64_t{4} << 20;

/// Opens a step by its manifest, with all its files.
Format manifest_format();

/// Opens a file only when it is read, as one of many ranks needs few. The caller then calls read_large_values().
Checkpoint open_step_lazily(FileSystem& fs, const std::string& folder);
/// Throws what opening the step in `folder` would, if `manifest` were its manifest.
void check_manifest(FileSystem& fs, const std::string& folder, std::string_view manifest);

/// What one of a step's files holds.
enum class Holds : std::uint8_t {
  kAll,  ///< In version 1, a rank has one file.
  kModel,
  kState,  ///< Needed only to go on training.
  kOther,  ///< Not the model's, and not known to be training state.
  kSideFile,
};

std::string_view name_of(Holds holds);

struct ListedFile {
  Holds holds = Holds::kAll;
  /// The model, if it holds that of one.
  std::string part;
  std::uint64_t size = 0;
  /// Of the first `checked_size` bytes: a header, or all of a side file.
  std::uint32_t checksum = 0;
  std::uint64_t checked_size = 0;
  /// Its tensors were put together because they had stopped changing.
  bool is_unchanged = false;
  /// The hash of all that it holds, and a token that it shares with its hard links. Both may be empty.
  std::string content;
  std::string copy;
};

Value to_value(const ListedFile& file);
ListedFile listed_file_from(const Value& described);

/// All that the journal records of a commit.
struct StepRecord {
  std::int64_t step = 0;
  double time = 0;
  bool finite = true;
  Metrics metrics;
  Criterion criterion;
  /// How many records the journal had.
  std::uint64_t journal_length = 0;
};

/// A manifest without its tensors and its tree, which is quick to read.
struct StepSummary : StepRecord {
  std::int64_t version = kStepVersion;
  std::map<std::string, ListedFile> files;
  std::vector<std::int64_t> weights;
  bool has_optimizer = false;

  /// Those that `keep_resumable` may remove: none if no model would be left.
  std::vector<std::string> state_files() const;
};

/// Of a manifest's text.
StepSummary summarise_manifest(std::string_view json);
/// Both throw IoError with ENOENT if there is no manifest, and DamagedError.
StepSummary read_step_summary(FileSystem& fs, const std::string& folder);
Value read_step_manifest(FileSystem& fs, const std::string& folder);

/// Merges the receipts of all ranks, which are fragments of a manifest, and writes it durably. Throws MismatchError if
/// they leave a hole, and Error if the step could not be opened.
StepSummary write_manifest(const std::string& folder, const StepRecord& record, const std::vector<Value>& receipts,
                           FileSystem& fs);

/// Whether the step in `folder` can be read, and has the model weights that the receipts describe.
bool has_same_weights(const std::string& folder, const std::vector<Value>& receipts, FileSystem& fs);

/// The model tensors in which a receipt records NaN or +infinity.
std::vector<std::string> diverged_tensors(const Value& receipt);

/// CRC-32C.
std::uint32_t crc_of(std::string_view bytes);
/// JSON whose last member is the checksum of the text before it.
std::string sealed(const Value& object);
/// Checks the seal and the version. Throws DamagedError, or Error.
Value parse_manifest(std::string_view json);

}  // namespace tensorkeep
