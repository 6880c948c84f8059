#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/facts/listing.h"

// The counters and scores that training loops store beside the weights.

namespace tensorkeep {

/// A number, a NumPy scalar or a tensor of one element.
std::optional<double> stored_number(const Checkpoint& checkpoint, const Value& value);
/// Empty for anything but a map.
std::vector<Value::Entry> entries_if_map(const Value& value);
/// The last part of a path from any system. Stored paths go stale when a run moves, so only this is trusted.
std::string file_name_of(std::string_view path);
/// Whether a stored path, from any system and any folder, ends in a save's name.
bool path_names(std::string_view path, std::string_view name);

struct StoredCounter {
  std::string_view key;
  Counts counts;
  std::int64_t value = 0;
};

/// The keys under which loops store how far they have come. Those of steps come first.
std::span<const StoredCounter> stored_counters();
std::optional<std::int64_t> stored_count(const Checkpoint& checkpoint, std::string_view key);
/// The first stored counter that is at most 1 from `number`, as one counts from 0 where the other counts from 1.
std::optional<StoredCounter> counter_near(const Checkpoint& checkpoint, std::int64_t number);

/// The counters of all of a run's files. One file may agree with its number by chance; a series does not.
class StoredCounts {
 public:
  void add(const Checkpoint& checkpoint, const Entry& entry);
  /// Works out what the numbers in the names count, and whether that is time.
  void explain_numbers(Listing& listing) const;
  /// Raises a doubt where the files say that they are not one training in the order of their numbers.
  void look_for_other_trainings(Listing& listing) const;

 private:
  bool follows_numbers(std::string_view key, const std::vector<Entry*>& entries) const;
  bool rises(std::string_view key, const std::vector<Entry*>& entries) const;

  std::map<std::string, std::map<std::string_view, std::int64_t>> by_name_;
};

}  // namespace tensorkeep
