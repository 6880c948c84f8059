#pragma once

#include "trainers/logs/row.h"

namespace tensorkeep {

/// Finds the named numbers in lines of text: "epoch: 3", "val loss 0.25", "acc=81.5%", "'loss': tensor(0.25)".
/// It goes through a line once, and uses patterns only for a name that it has not met before.
class PairReader {
 public:
  explicit PairReader(LogSink& sink) : sink_(sink) {}

  /// Adds the line's numbers to `row`. `split`, such as "val", is what the scores are of if the line does not say.
  /// Returns whether the name of any score tells its good direction.
  bool read(std::string_view line, std::string_view split, LogRow& row);

 private:
  /// What a name says by itself, wherever it stands.
  struct Name {
    /// "val_loss" for "val loss".
    std::string joined;
    Column column = Column::kScore;
    bool has_direction = false;
    bool is_only_a_split = false;
    bool starts_with_split = false;
    /// Set once the name has been used with no other word before it.
    std::optional<Field> field;
  };

  Name& name_spelled(std::string_view spelled);
  Field field_for(Name& name, std::string_view before, std::string_view after, std::string_view split);

  LogSink& sink_;
  NameTable<Name> names_;
  std::string qualified_name_;
};

/// Takes out, and puts in doubt, each metric to which the row gives two values.
void drop_contradictions(LogRow& row, LogSink& sink);

/// `word` is in lower case.
bool starts_with_word_in_any_case(std::string_view line, std::string_view word);

}  // namespace tensorkeep
