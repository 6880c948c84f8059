#include "tensorkeep/search/transducer.h"

#include <map>

#include "tensorkeep/core/text.h"
#include "tensorkeep/search/alignment.h"

namespace tensorkeep {
namespace {

/// Most frames give the blank, which leaves the decoder as it is. So a state is joined with several frames at once:
/// one call of the joiner costs as much as many rows.
class JoinedFrames {
 public:
  JoinedFrames(Transducer& model, std::size_t frames_ahead) : model_(model), frames_ahead_(frames_ahead) {}

  /// Frames are asked for in order.
  void prepare(const std::vector<int>& states, std::size_t frame) {
    std::erase_if(blocks_, [&](const Block& block) { return block.end_frame <= frame; });
    std::vector<int> missing;
    for (const int state : states) {
      if (!block_of(state) && std::ranges::count(missing, state) == 0) missing.push_back(state);
    }
    if (missing.empty()) return;
    const std::size_t count = std::min(frames_ahead_, model_.frames() - frame);
    const auto logits = std::make_shared<const Matrix>(model_.join(missing, frame, count));
    if (logits->rows != missing.size() * count)
      fail<MismatchError>("the joiner gives {} rows, where {} were asked for", logits->rows, missing.size() * count);
    for (std::size_t i = 0; i < missing.size(); ++i)
      blocks_.push_back({missing[i], frame, frame + count, logits, i * count});
  }

  std::span<const float> logits(int state, std::size_t frame) const {
    const Block& block = *block_of(state);
    return (*block.logits)[block.first_row + frame - block.first_frame];
  }

 private:
  struct Block {
    int state;
    std::size_t first_frame;
    std::size_t end_frame;
    std::shared_ptr<const Matrix> logits;
    std::size_t first_row;
  };

  const Block* block_of(int state) const {
    const auto found = std::ranges::find(blocks_, state, &Block::state);
    return found == blocks_.end() ? nullptr : &*found;
  }

  Transducer& model_;
  std::size_t frames_ahead_;
  std::vector<Block> blocks_;
};

/// In each round the paths at the earliest frame take one step, and the best of those steps and of the paths that wait
/// at later frames stay.
class TransducerSearch {
 public:
  TransducerSearch(Transducer& model, const Vocabulary& vocabulary, const TransducerOptions& options)
      : model_(model),
        vocabulary_(vocabulary),
        options_(options),
        blank_(*vocabulary.blank()),
        joined_(model, options.beam == 1 ? kFramesAheadAlone : kFramesAheadInBeam) {}

  Hypothesis run() {
    for (std::size_t frame = 0; frame < model_.frames(); frame = std::ranges::min(paths_, {}, &Path::frame).frame)
      take_step(frame);
    const auto rank = [&](const Path& path) {
      return path.score / static_cast<double>(sentences_[path.sentence].length + options_.start_length);
    };
    return spell(std::ranges::max(paths_, {}, rank));
  }

 private:
  static constexpr std::size_t kFramesAheadAlone = 8;
  static constexpr std::size_t kFramesAheadInBeam = 4;
  static constexpr int kWaits = -1;

  /// Equal tokens are one sentence, whatever their times.
  struct Sentence {
    int state = 0;
    std::size_t length = 0;
  };
  struct Emission {
    int earlier;
    int token;
    int frame;
  };
  struct Path {
    double score = 0;
    int sentence = 0;
    int last_emission = -1;
    std::size_t frame = 0;
    int tokens_in_frame = 0;
  };
  struct Move {
    double score;
    std::size_t path;
    int token = kWaits;
    int duration = 0;
  };

  void take_step(std::size_t frame) {
    states_.clear();
    for (const Path& path : paths_) {
      if (path.frame == frame) states_.push_back(sentences_[path.sentence].state);
    }
    joined_.prepare(states_, frame);
    moves_.clear();
    for (std::size_t i = 0; i < paths_.size(); ++i) {
      if (paths_[i].frame == frame) {
        add_moves(i);
      } else {
        moves_.push_back({paths_[i].score, i});
      }
    }
    std::ranges::stable_sort(moves_, std::greater(), &Move::score);
    moves_.resize(std::min(moves_.size(), options_.beam));
    std::vector<Path> next;
    for (const Move& move : moves_) {
      const Path path = after(move);
      const auto same = std::ranges::find_if(
          next, [&](const Path& other) { return other.sentence == path.sentence && other.frame == path.frame; });
      if (same == next.end()) {
        next.push_back(path);
      } else {
        same->score = std::max(same->score, path.score) + std::log1p(std::exp(-std::abs(same->score - path.score)));
      }
    }
    paths_ = std::move(next);
  }

  void add_moves(std::size_t index) {
    const Path& path = paths_[index];
    const std::span<const float> logits = joined_.logits(sentences_[path.sentence].state, path.frame);
    if (logits.size() != vocabulary_.size() + options_.durations.size())
      fail<MismatchError>("the joiner has {} classes, but there are {}", logits.size(),
                          count_of(vocabulary_.size(), "label"));
    scores_.resize(logits.size());
    const std::span<float> of_tokens = std::span(scores_).first(vocabulary_.size());
    const std::span<float> of_durations = std::span(scores_).subspan(vocabulary_.size());
    log_softmax(logits.first(of_tokens.size()), of_tokens);
    if (!of_durations.empty()) log_softmax(logits.last(of_durations.size()), of_durations);
    best_of(of_tokens, options_.beam, kImpossible, best_);
    for (const auto& [score, token] : best_) {
      if (of_durations.empty()) moves_.push_back({path.score + score, index, token});
      for (std::size_t i = 0; i < of_durations.size(); ++i)
        moves_.push_back({path.score + score + of_durations[i], index, token, options_.durations[i]});
    }
  }

  Path after(const Move& move) {
    Path path = paths_[move.path];
    path.score = move.score;
    if (move.token == kWaits) return path;
    const bool is_blank = move.token == blank_ || move.token == options_.ignored;
    if (!is_blank) {
      const auto [known, is_new] = longer_.try_emplace({path.sentence, move.token}, sentences_.size());
      const Sentence before = sentences_[path.sentence];
      if (is_new) sentences_.push_back({model_.after(before.state, move.token), before.length + 1});
      path.sentence = known->second;
      emissions_.push_back({path.last_emission, move.token, static_cast<int>(path.frame)});
      path.last_emission = static_cast<int>(emissions_.size()) - 1;
      ++path.tokens_in_frame;
    }
    const bool must_move_on = is_blank || path.tokens_in_frame >= options_.tokens_per_frame;
    if (must_move_on || move.duration > 0) {
      path.frame = std::min(path.frame + std::max(move.duration, 1), model_.frames());
      path.tokens_in_frame = 0;
    }
    return path;
  }

  Hypothesis spell(const Path& path) const {
    Hypothesis hypothesis{.score = path.score};
    Frames frames;
    for (int at = path.last_emission; at >= 0; at = emissions_[at].earlier) {
      hypothesis.tokens.push_back(emissions_[at].token);
      frames.emplace_back(emissions_[at].frame, emissions_[at].frame + 1);
    }
    std::ranges::reverse(hypothesis.tokens);
    std::ranges::reverse(frames);
    hypothesis.text = vocabulary_.decode(hypothesis.tokens);
    add_words(hypothesis, frames, vocabulary_);
    return hypothesis;
  }

  Transducer& model_;
  const Vocabulary& vocabulary_;
  const TransducerOptions& options_;
  int blank_;
  JoinedFrames joined_;
  std::vector<Path> paths_{Path()};
  std::vector<Sentence> sentences_{Sentence()};
  /// From a sentence and a token to the sentence that they make.
  std::map<std::pair<int, int>, int> longer_;
  std::vector<Emission> emissions_;
  // Kept between steps for their memory.
  std::vector<int> states_;
  std::vector<Move> moves_;
  std::vector<float> scores_;
  std::vector<std::pair<float, int>> best_;
};

}  // namespace

Hypothesis transducer_search(Transducer& model, const Vocabulary& vocabulary, const TransducerOptions& options) {
  if (!vocabulary.blank()) fail<MismatchError>("the vocabulary has no blank");
  if (options.beam == 0) fail("the beam must hold at least one path");
  return TransducerSearch(model, vocabulary, options).run();
}

}  // namespace tensorkeep
