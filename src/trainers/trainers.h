#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "conventions/metrics.h"
#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/facts/listing.h"

// Other trainers' directories.

namespace tensorkeep {

inline constexpr std::string_view kTensorFlow = "TensorFlow";
inline constexpr std::string_view kAthena = "Athena";
inline constexpr std::string_view kHuggingFace = "Hugging Face";
inline constexpr std::string_view kLightning = "Lightning";
inline constexpr std::string_view kFairseq = "fairseq";
inline constexpr std::string_view kEspnet = "ESPnet";
inline constexpr std::string_view kIcefall = "icefall";
inline constexpr std::string_view kKeras = "Keras";
inline constexpr std::string_view kSpeechBrain = "SpeechBrain";

enum class Detail : std::uint8_t { kCheckpoints, kScores };

/// Opens an unchecked entry's headers to see whether it is whole. Returns whether it is complete.
/// Only damage makes it incomplete: an I/O error is thrown.
bool check(FileSystem& fs, Entry& entry);

Listing list_other_trainer(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail);

/// What is wrong with each log that lies in another trainer's run, and cannot be read.
std::vector<std::string> unreadable_logs(FileSystem& fs, const Listing& listing, const RunOptions& options);

/// Opens an entry's headers, and sets its state. Returns nothing if it is incomplete.
std::optional<Checkpoint> open_entry(FileSystem& fs, Entry& entry);

/// Takes them out of the state file first.
void remove_tensorflow_checkpoints(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                                   const RunOptions& options);

}  // namespace tensorkeep
