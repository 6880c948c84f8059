#include "frontend/account.h"

#include <algorithm>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// "a, b and c". There is at least one.
std::string in_a_sentence(std::vector<std::string> items) {
  const std::string last = items.back();
  items.pop_back();
  return items.empty() ? last : text("{} and {}", join(items, ", "), last);
}

std::string amount_of(const Tally& tally) {
  const bool is_one_file = tally.kind == "file" && tally.names.size() == 1;
  return is_one_file ? quote(tally.names[0]) : count_of(tally.names.size(), tally.kind);
}

}  // namespace

void Account::add(const Tally& tally) {
  const auto same = std::ranges::find_if(
      tallies_, [&](const Tally& other) { return other.action == tally.action && other.kind == tally.kind; });
  if (same == tallies_.end()) return tallies_.push_back(tally);
  same->names.insert(same->names.end(), tally.names.begin(), tally.names.end());
}

std::string Account::summary() const {
  std::vector<std::string> actions;
  for (const Tally& tally : tallies_) {
    if (std::ranges::count(actions, tally.action) == 0) actions.push_back(tally.action);
  }
  std::vector<std::string> clauses;
  for (const std::string& action : actions) {
    std::vector<std::string> amounts;
    for (const Tally& tally : tallies_) {
      if (tally.action == action) amounts.push_back(amount_of(tally));
    }
    clauses.push_back(text("{} {}", in_a_sentence(amounts), action));
  }
  return join(clauses, "; ");
}

Value Account::to_value() const {
  const Value described = Value::list();
  for (const Tally& tally : tallies_) {
    described.push_back(
        Value::map({{"action", tally.action}, {"kind", tally.kind}, {"names", Value::list_of(tally.names)}}));
  }
  return described;
}

}  // namespace tensorkeep
