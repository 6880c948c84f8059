#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "conventions/wrappers.h"

// Pairs the names of two copies of a model.

namespace tensorkeep {

/// Pairs two lists of names: equal ones first, then those that differ only by wrappers, by the two spellings of
/// weight normalisation, or by one prefix that all the rest share.
struct NameMatch {
  /// For each of the first list, its index in the second.
  std::vector<std::optional<std::size_t>> partner;
  /// Each rule that was needed, in words, once.
  std::vector<std::string> explanations;
};

struct MatchRules {
  /// Off where a wrong pairing would change a model rather than a report.
  bool any_prefix = true;
};

NameMatch match_names(const std::vector<std::string>& first, const std::vector<std::string>& second,
                      MatchRules rules = {});

/// What to replace at the start of `from` names to get `to` names, if that would pair most of them.
std::optional<std::pair<std::string, std::string>> likely_rename(const std::vector<std::string>& from,
                                                                 const std::vector<std::string>& to);

}  // namespace tensorkeep
