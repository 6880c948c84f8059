#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "tensorkeep/facts/listing.h"

// What the name of a metric says about it.

namespace tensorkeep {

/// For a score whose record does not say what it measures.
inline constexpr std::string_view kUnnamedMetric = "score";

/// Lower-case words joined by "_": "CTCAccuracy" and "eval/WER" become "ctc_accuracy" and "eval_wer".
std::string in_words(std::string_view metric);

/// Low for losses and error rates, high for accuracies and the like. Nothing if the name does not tell.
std::optional<Mode> mode_from_name(std::string_view metric);

/// Whether it was measured on data that the model was not trained on: "val_loss", "test/acc".
bool is_held_out(std::string_view metric);
/// Held out, but not on the test set.
bool is_validation(std::string_view metric);
/// Whether the name says what data was used, but not what was measured: "train", "val".
bool is_only_a_split(std::string_view metric);
/// False for counters, rates and timings: "step", "lr", "eval_runtime".
bool measures_quality(std::string_view metric);

/// "loss" or "train_loss", which mostly just falls, and so says little about which save is best.
bool is_training_loss(std::string_view metric);
/// The loss that is minimised, on any data, and not one of its terms: "train/loss" and "val_loss", but not "kl_loss".
bool is_whole_loss(std::string_view metric);
/// Whether a value of this name, stored with a save, is a score of that save: "val_loss", but not "best_loss" or "lr".
bool names_own_score(std::string_view name);

/// The key of a map that holds scores: "metrics", "val", "eval_results".
bool names_group_of_scores(std::string_view key);
/// The same for two spellings of one metric: "valid_loss", "Val Loss" and "val/loss".
std::string essence_of_metric(std::string_view metric);

}  // namespace tensorkeep
