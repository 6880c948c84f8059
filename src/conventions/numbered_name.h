#pragma once

#include <string>
#include <vector>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// The numbers in a checkpoint's name: "model-epoch=3-val_loss=0.25.ckpt".
struct NumberedName {
  struct Number {
    std::string label;  ///< The word before it.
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

/// The word beside a series' counter that says that it counts time: "step", "epoch", "iter", "checkpoint" or "ckpt".
std::optional<std::string> time_word_of(const std::vector<NumberedName>& series);

/// The word before a number that changes, and that is neither the counter, a score nor a date: "split" for
/// "split0_epoch3.pt" and "split1_epoch7.pt". It is empty if the number has no word.
std::optional<std::string> unexplained_number_of(const std::vector<NumberedName>& series);

/// The series with its whole numbers filled in: the same for two saves of one step that differ only in their scores.
std::string with_whole_numbers(const NumberedName& name);

/// Whether a number before the counter tells trainings apart, as the date does if the epochs start again with another.
bool mixes_trainings(const std::vector<NumberedName>& series);

/// Whether an alias counts what a series does: "best_epoch3.pt" and "model-epoch=5.pt", or "net_3_best.pt" and
/// "net_5.pt".
bool count_alike(const NumberedName& alias, const NumberedName& other);

}  // namespace tensorkeep
