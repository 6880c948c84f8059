#include "tensorkeep/search/wfst.h"

#include <map>
#include <utility>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr float kNever = -kImpossible;

/// Passes tokens through the graph, one label at a time. A token is the cheapest path to a state within its group.
class TokenPasser {
 public:
  struct Path {
    std::int32_t state;
    /// Which row of scores goes with it.
    std::int32_t group;
    float cost;
    /// Its last word in `trail_`, or -1.
    std::int32_t trail;
  };

  TokenPasser(const Fst& graph, const WfstOptions& options) : graph_(graph), options_(options) {
    offer({graph.start(), 0, 0, -1}, 0);
    follow_epsilons(kNever);
  }

  std::vector<Path>& paths() { return paths_; }

  /// Takes one label. `regroup(group, label)` gives the group that a path is in afterwards.
  template <class Scores, class Regroup>
  void pass(const Scores& scores_of, const Regroup& regroup, float best_elsewhere = kNever) {
    before_.swap(paths_);
    paths_.clear();
    ++epoch_;
    if (before_.empty()) return;
    std::iter_swap(before_.begin(), std::ranges::min_element(before_, {}, &Path::cost));
    const float cutoff = std::min(pruning_cutoff(), best_elsewhere + options_.beam);
    // Where the limits on the number of paths decide, the next beam is as wide as they made this one.
    const float width = cutoff == before_[0].cost + options_.beam ? options_.beam : cutoff - before_[0].cost + 0.5F;
    float next_cutoff = kNever;
    for (const Path& path : before_) {
      if (path.cost > cutoff) continue;
      const std::span<const float> scores = scores_of(path.group);
      for (const Fst::Arc& arc : graph_.label_arcs(path.state)) {
        const float cost = path.cost + arc.cost - options_.acoustic_scale * scores[arc.input - 1];
        if (!(cost < next_cutoff)) continue;
        next_cutoff = std::min(next_cutoff, cost + width);
        offer({arc.next, regroup(path.group, arc.input - 1), cost, path.trail}, arc.output);
      }
    }
    follow_epsilons(next_cutoff);
    ++time_;
  }

  Hypothesis spell(const Path& path, double cost) const {
    Hypothesis hypothesis{.score = -cost};
    double end = time_;
    for (std::int32_t at = path.trail; at >= 0; at = trail_[at].previous) {
      const std::string& word = graph_.word(trail_[at].word);
      if (word != "<s>" && word != "</s>")
        hypothesis.words.push_back({word, static_cast<double>(trail_[at].time), std::exchange(end, trail_[at].time)});
    }
    std::ranges::reverse(hypothesis.words);
    for (const Word& word : hypothesis.words) hypothesis.text += (hypothesis.text.empty() ? "" : " ") + word.text;
    return hypothesis;
  }

 private:
  struct Emitted {
    std::int32_t previous, word, time;
  };
  struct Slot {
    std::uint32_t epoch = 0;
    std::uint32_t path = 0;
  };

  float pruning_cutoff() {
    const auto nth = [&](std::size_t n) {
      if (n >= before_.size()) return kNever;
      costs_.resize(before_.size());
      std::ranges::transform(before_, costs_.begin(), &Path::cost);
      std::ranges::nth_element(costs_, costs_.begin() + static_cast<std::ptrdiff_t>(n));
      return costs_[n];
    };
    const float cutoff = before_[0].cost + options_.beam;
    const std::size_t within = std::ranges::count_if(before_, [&](const Path& path) { return path.cost <= cutoff; });
    if (within > options_.max_active) return nth(options_.max_active - 1);
    return within < options_.min_active ? nth(options_.min_active - 1) : cutoff;
  }

  Slot& slot_of(const Path& path) {
    std::size_t at =
        (static_cast<std::uint64_t>(path.group) << 32 | static_cast<std::uint32_t>(path.state)) * 0x9e3779b97f4a7c15 >>
        32;
    for (;; ++at) {
      Slot& slot = slots_[at & (slots_.size() - 1)];
      if (slot.epoch != epoch_ || (paths_[slot.path].state == path.state && paths_[slot.path].group == path.group))
        return slot;
    }
  }

  void offer(Path path, std::int32_t word) {
    if (2 * paths_.size() >= slots_.size()) {
      slots_.assign(2 * slots_.size(), {});
      for (std::uint32_t i = 0; i < paths_.size(); ++i) slot_of(paths_[i]) = {epoch_, i};
    }
    Slot& slot = slot_of(path);
    if (slot.epoch == epoch_ && paths_[slot.path].cost <= path.cost) return;
    if (word != 0) trail_.push_back({std::exchange(path.trail, static_cast<std::int32_t>(trail_.size())), word, time_});
    if (slot.epoch != epoch_) {
      slot = {epoch_, static_cast<std::uint32_t>(paths_.size())};
      paths_.emplace_back();
    }
    paths_[slot.path] = path;
    if (!graph_.epsilon_arcs(path.state).empty()) pending_.push_back(slot.path);
  }

  void follow_epsilons(float cutoff) {
    for (std::size_t i = 0; i < pending_.size(); ++i) {
      if (i > 1000 * paths_.size()) fail("the graph has a cycle of epsilon arcs with a negative cost");
      const Path path = paths_[pending_[i]];
      for (const Fst::Arc& arc : graph_.epsilon_arcs(path.state)) {
        if (path.cost + arc.cost < cutoff) offer({arc.next, path.group, path.cost + arc.cost, path.trail}, arc.output);
      }
    }
    pending_.clear();
  }

  const Fst& graph_;
  const WfstOptions& options_;
  std::vector<Path> paths_;
  std::vector<Path> before_;
  std::vector<Slot> slots_ = std::vector<Slot>(256);
  std::vector<std::uint32_t> pending_;
  std::vector<Emitted> trail_;
  std::vector<float> costs_;
  std::uint32_t epoch_ = 1;
  std::int32_t time_ = 0;
};

Hypothesis unfinished(TokenPasser& passer) {
  if (passer.paths().empty())
    fail<MismatchError>(
        "no path through the graph fits the scores\n  hint: is it built for this model's tokens, and for CTC with the "
        "blank?");
  const TokenPasser::Path cheapest = std::ranges::min(passer.paths(), {}, &TokenPasser::Path::cost);
  Hypothesis hypothesis = passer.spell(cheapest, cheapest.cost);
  hypothesis.cut_off = true;
  return hypothesis;
}

}  // namespace

Hypothesis wfst_search(const Matrix& scores, const Fst& graph, const WfstOptions& options) {
  TokenPasser passer(graph, options);
  for (std::size_t t = 0; t < scores.rows; ++t) passer.pass([&](int) { return scores[t]; }, [](int, int) { return 0; });
  const auto total = [&](const TokenPasser::Path& path) { return path.cost + graph.final_cost(path.state); };
  const auto best = std::ranges::min_element(passer.paths(), {}, total);
  return best != passer.paths().end() && total(*best) < kNever ? passer.spell(*best, total(*best)) : unfinished(passer);
}

Hypothesis wfst_search(const Step& step, int end, std::size_t limit, const Fst& graph, const WfstOptions& options) {
  TokenPasser passer(graph, options);
  std::vector<Prefix> prefixes(1);
  Matrix scores;
  std::optional<Hypothesis> best;
  float cheapest_end = kNever;
  for (std::size_t length = 1; !passer.paths().empty(); ++length) {
    step(prefixes, scores);
    for (const TokenPasser::Path& path : passer.paths()) {
      const float cost = path.cost + graph.final_cost(path.state) - options.acoustic_scale * scores[path.group][end];
      // An end that the model all but rules out is none.
      if (!(cost - path.cost < options.beam + graph.final_cost(path.state))) continue;
      cheapest_end = std::min(cheapest_end, cost);
      if (best && -cost / static_cast<double>(length) <= best->score) continue;
      best = passer.spell(path, cost / static_cast<double>(length));
      best->tokens = prefixes[path.group].tokens;
    }
    if (length >= limit) break;
    const auto width = static_cast<int>(scores.columns);
    passer.pass([&](int group) { return std::as_const(scores)[group]; },
                [&](int group, int label) { return group * width + label; }, cheapest_end);
    // The model is asked only about paths that will survive.
    std::vector<TokenPasser::Path>& paths = passer.paths();
    std::ranges::sort(paths, {}, &TokenPasser::Path::cost);
    paths.resize(std::min(paths.size(), options.max_active));
    while (paths.size() > std::max<std::size_t>(options.min_active, 1) &&
           paths.back().cost > paths[0].cost + options.beam)
      paths.pop_back();
    std::map<int, int> rows;
    std::vector<Prefix> longer;
    for (TokenPasser::Path& path : paths) {
      const auto [row, is_new] = rows.try_emplace(path.group, longer.size());
      if (is_new)
        longer
            .emplace_back(Prefix{0, static_cast<std::size_t>(path.group / width), prefixes[path.group / width].tokens})
            .tokens.push_back(path.group % width);
      path.group = row->second;
    }
    prefixes = std::move(longer);
  }
  Hypothesis found = best ? *std::move(best) : unfinished(passer);
  found.words.clear();
  return found;
}

}  // namespace tensorkeep
