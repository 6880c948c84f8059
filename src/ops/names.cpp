#include "ops/names.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The starts of two names that are left once the whole parts that end both are taken off.
std::pair<std::string, std::string> differing_starts(std::string_view a, std::string_view b) {
  const auto at_boundary = [](std::string_view name, std::size_t tail) {
    return tail == name.size() || contains("./", name.substr(name.size() - tail - 1, 1));
  };
  auto tail = static_cast<std::size_t>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin());
  while (tail > 0 && !(at_boundary(a, tail) && at_boundary(b, tail))) --tail;
  return {std::string(a.substr(0, a.size() - tail)), std::string(b.substr(0, b.size() - tail))};
}

using Spelling = std::function<std::string(const std::string&)>;

class Matcher {
 public:
  Matcher(const std::vector<std::string>& first, const std::vector<std::string>& second)
      : first_(first), second_(second), taken_(second.size()) {
    result.partner.resize(first.size());
  }

  NameMatch result;

  /// Pairs what is still single and is spelled alike, unless that spelling is ambiguous. Returns the first new pair.
  std::optional<std::pair<std::string, std::string>> pair_by(const Spelling& spell_first,
                                                             const Spelling& spell_second) {
    std::unordered_map<std::string, std::pair<std::vector<std::size_t>, std::vector<std::size_t>>> groups;
    for (std::size_t i = 0; i < first_.size(); ++i) {
      if (!result.partner[i]) groups[spell_first(first_[i])].first.push_back(i);
    }
    for (std::size_t j = 0; j < second_.size(); ++j) {
      if (!taken_[j]) groups[spell_second(second_[j])].second.push_back(j);
    }
    std::optional<std::pair<std::size_t, std::size_t>> example;
    for (const auto& [spelling, group] : groups) {
      if (group.first.size() != 1 || group.second.size() != 1) continue;
      const std::pair pair(group.first[0], group.second[0]);
      result.partner[pair.first] = pair.second;
      taken_[pair.second] = true;
      example = std::min(example.value_or(pair), pair);
    }
    if (!example) return std::nullopt;
    return std::pair(first_[example->first], second_[example->second]);
  }

  std::vector<std::string> single(bool of_first) const {
    std::vector<std::string> names;
    for (std::size_t i = 0; i < (of_first ? first_ : second_).size(); ++i) {
      if (of_first ? !result.partner[i] : !taken_[i]) names.push_back((of_first ? first_ : second_)[i]);
    }
    return names;
  }

  void explain_prefix(const std::pair<std::string, std::string>& example) {
    const auto [a, b] = differing_starts(example.first, example.second);
    const std::string explanation =
        a.empty() || b.empty()
            ? text("names in the {} have the prefix {}", a.empty() ? "second" : "first", quote(a + b))
            : text("names that start with {} in the first start with {} in the second", quote(a), quote(b));
    if (std::ranges::count(result.explanations, explanation) == 0) result.explanations.push_back(explanation);
  }

 private:
  const std::vector<std::string>& first_;
  const std::vector<std::string>& second_;
  std::vector<bool> taken_;
};

}  // namespace

std::optional<std::pair<std::string, std::string>> likely_rename(const std::vector<std::string>& from,
                                                                 const std::vector<std::string>& to) {
  constexpr std::size_t kSamples = 4;
  constexpr std::size_t kCandidates = 16;
  // Candidates come from a few names and their closest counterparts; each is then tried on all.
  std::set<std::tuple<std::size_t, std::string, std::string>> candidates;
  for (std::size_t i = 0; i < from.size(); i += std::max<std::size_t>(from.size() / kSamples, 1)) {
    for (const std::string& other : to) {
      const auto [a, b] = differing_starts(from[i], other);
      if (a.size() < from[i].size()) candidates.emplace(a.size() + b.size(), a, b);
      if (candidates.size() > kCandidates) candidates.erase(std::prev(candidates.end()));
    }
  }
  const std::unordered_set<std::string_view> wanted(to.begin(), to.end());
  std::optional<std::pair<std::string, std::string>> best;
  std::size_t most = std::min(from.size(), to.size()) / 2;
  for (const auto& candidate : candidates) {
    const std::string& old_start = std::get<1>(candidate);
    const std::string& new_start = std::get<2>(candidate);
    const auto paired = static_cast<std::size_t>(std::ranges::count_if(from, [&](const std::string& name) {
      return name.starts_with(old_start) && wanted.contains(new_start + name.substr(old_start.size()));
    }));
    if (paired > most) best.emplace(old_start, new_start);
    most = std::max(most, paired);
  }
  return best;
}

NameMatch match_names(const std::vector<std::string>& first, const std::vector<std::string>& second, MatchRules rules) {
  Matcher matcher(first, second);
  const auto pair_with_prefixes = [&](const std::string& first_start, const std::string& second_start) {
    const auto spelling = [](const std::string& start, int level) -> Spelling {
      return [start, level](const std::string& name) {
        if (!name.starts_with(start)) return '\0' + start + name;
        const std::string rest = level > 0 ? without_wrappers(name.substr(start.size())) : name.substr(start.size());
        return level > 1 ? with_old_weight_norm(rest) : rest;
      };
    };
    const auto pair_at = [&](int level) {
      return matcher.pair_by(spelling(first_start, level), spelling(second_start, level));
    };
    if (const auto example = pair_at(0); example && first_start != second_start) matcher.explain_prefix(*example);
    if (const auto example = pair_at(1)) matcher.explain_prefix(*example);
    if (const auto example = pair_at(2)) {
      matcher.result.explanations.push_back(
          text("weight normalisation is spelled in two ways: {} is {}", quote(example->first), quote(example->second)));
    }
  };
  pair_with_prefixes("", "");
  // Only when nothing has matched: between models that share names, "encoder." for "decoder." is a difference.
  if (rules.any_prefix && matcher.single(true).size() == first.size()) {
    if (const auto rename = likely_rename(first, second); rename && (rename->first.empty() || rename->second.empty() ||
                                                                     (rename->first + rename->second).ends_with('/'))) {
      pair_with_prefixes(rename->first, rename->second);
    }
  }
  return std::move(matcher.result);
}

}  // namespace tensorkeep
