#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/runs/listing.h"

// Other trainers' directories.

namespace tensorkeep {

inline constexpr std::string_view kTensorFlow = "TensorFlow";
inline constexpr std::string_view kAthena = "Athena";
inline constexpr std::string_view kHuggingFace = "Hugging Face";
inline constexpr std::string_view kLightning = "Lightning";
inline constexpr std::string_view kFairseq = "fairseq";
inline constexpr std::string_view kEspnet = "ESPnet";
inline constexpr std::string_view kIcefall = "icefall";

/// For a score whose record does not say what it measures.
inline constexpr std::string_view kUnnamedMetric = "score";

Listing list_other_trainer(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail);

/// What is wrong with each log that lies in another trainer's run, and cannot be read.
std::vector<std::string> unreadable_logs(FileSystem& fs, const Listing& listing, const RunOptions& options);

/// Opens an entry's headers, and sets its state. Returns nothing if it is incomplete, or of a kind that we only list.
std::optional<Checkpoint> open_entry(FileSystem& fs, Entry& entry);

/// Nothing unless `names`, the folder's, hold a state file or a TensorFlow checkpoint.
std::optional<Listing> list_tensorflow(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                                       const RunOptions& options);
/// Takes them out of the state file first.
void remove_tensorflow_checkpoints(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                                   const RunOptions& options);
void add_athena_scores(FileSystem& fs, Listing& listing);

/// Any folder whose checkpoints have numbers in their names.
Listing list_numbered(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                      const RunOptions& options);
/// Adds the scores that the trainer keeps in its checkpoints, or beside them.
void add_recorded_scores(FileSystem& fs, Listing& listing);

/// The numbers in a checkpoint's name: "model-epoch=3-val_loss=0.25.ckpt".
struct NumberedName {
  struct Number {
    std::string label;  ///< The word before it, in lower case.
    double value;
    bool whole;
  };

  std::string name;
  /// The name with "#" for each number: the same for all of one series.
  std::string series;
  std::vector<Number> numbers;
  /// The numbers that tell trainings or parts of a model apart, such as "fold0" and "rank1". They stay in `series`.
  std::string variant;

  explicit NumberedName(std::string file_name);
};

/// Entries for names of one series, from oldest to newest; names that count the same keep their order.
/// Which number is the step, the epoch or a score shows from all of them together.
std::vector<Entry> entries_of(const std::vector<NumberedName>& series, const std::string& folder);

}  // namespace tensorkeep
