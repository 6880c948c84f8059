#pragma once

#include "trainers/logs/row.h"

// Named numbers in a line of text: "epoch: 3", "val loss 0.25", "acc=81.5%".

namespace tensorkeep {

struct Pair {
  /// With the words that tell it from another: "val_loss" for the "loss" in "[val] loss: 0.3".
  std::string name;
  /// These two view the line.
  std::string_view spelled_name;
  std::string_view number;
  bool is_percent = false;
};

/// `split`, such as "val", is what the scores are of if the line does not say.
std::vector<Pair> find_pairs(std::string_view line, std::string_view split);

void add_pair(const Field& field, std::string_view number, bool is_percent, LogRow& row);
/// Takes out, and puts in doubt, each metric to which the row gives two values.
void drop_contradictions(LogRow& row, LogSink& sink);

/// A line with a mark in the place of each number. A long log has millions of lines but few shapes, so the slow search
/// for pairs is done once for each shape.
class LineShape {
 public:
  /// `line` must outlive the use of numbers().
  void read(std::string_view line);

  const std::string& outline() const { return outline_; }
  /// Digits that end a word, as in "top5", are not numbers.
  const std::vector<std::string_view>& numbers() const { return numbers_; }

 private:
  std::string outline_;
  std::vector<std::string_view> numbers_;
};

/// Where the pairs are in the lines of one shape.
class PairPlan {
 public:
  PairPlan(std::string_view line, const LineShape& shape, std::string_view split, LogSink& sink);

  /// False if another line of the shape has other names: "AP@0.75: 30" is not "AP@0.5: 40".
  bool fits(const LineShape& shape) const;
  void read(std::string_view line, const LineShape& shape, LogRow& row) const;
  /// Whether a score's name tells its good direction.
  bool has_quality() const { return has_quality_; }
  bool repeats_a_name() const { return repeats_a_name_; }

 private:
  /// A position in any line of the shape: so many bytes after the end of the number before it.
  struct Position {
    std::size_t numbers_before = 0;
    std::size_t bytes_after = 0;
  };

  struct Slot {
    Field field;
    Position start;
    Position end;
    bool is_percent = false;
  };

  static Position position_of(const char* at, std::string_view line, const LineShape& shape);
  static std::size_t offset_of(const Position& position, std::string_view line, const LineShape& shape);

  std::vector<Slot> slots_;
  std::vector<std::pair<std::size_t, std::string>> numbers_in_names_;
  bool has_quality_ = false;
  bool repeats_a_name_ = false;
};

}  // namespace tensorkeep
