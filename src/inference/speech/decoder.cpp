#include "tensorkeep/inference/speech/decoder.h"

#include "io/lines.h"
#include "tensorkeep/core/parallel.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kCtcBeam = 50;
constexpr std::size_t kAttentionBeam = 4;
constexpr float kWordLmWeight = 0.5;
constexpr float kTokenLmWeight = 0.1F;

}  // namespace

void DecodeOptions::read(Settings& settings) {
  for (const char* name : {"labels", "vocab"}) {
    if (const Value& given = settings.take(name); given.is_sequence()) {
      labels.clear();
      label_list = settings.all(name);
    } else {
      settings.read(name, labels);
    }
  }
  settings.read("blank", blank, INT32_MIN);
  settings.read("search", search);
  settings.read("beam", beam, 1);
  settings.read("beam_threshold", beam_threshold, 1);
  settings.read("n_best", n_best, 1);
  settings.read("lm", lm);
  settings.read("lm_weight", lm_weight);
  settings.read("word_bonus", word_bonus, INT32_MIN);
  settings.read("lexicon", lexicon);
  hotwords = settings.names("hotwords");
  settings.read("hotwords_file", hotwords_file);
  settings.read("hotword_weight", hotword_weight);
  settings.read("graph", graph);
  std::optional<std::size_t> beam_size;
  settings.read("beam_size", beam_size, 1);
  if (beam_size && !graph.empty()) fail("a graph's search is narrowed by --max-active and --beam, not by --beam-size");
  if (beam_size) beam = static_cast<double>(*beam_size);
  settings.read("words", words);
  settings.read("acoustic_scale", acoustic_scale);
  settings.read("max_active", max_active, 1);
  settings.read("min_active", min_active);
  settings.read("max_seq_len", max_seq_len, 1);
  settings.read("ctc_weight", ctc_weight);
  settings.read("at_weight", at_weight);
}

Vocabulary DecodeOptions::read_labels(FileSystem& fs) const {
  return labels.empty() ? Vocabulary(label_list) : Vocabulary::read(fs, labels);
}

void DecodeOptions::require_only_beam(const std::string& model) const {
  const DecodeOptions usual;
  const bool has_files = !lm.empty() || !lexicon.empty() || !graph.empty() || !words.empty();
  const bool has_weights = lm_weight || ctc_weight || acoustic_scale || hotword_weight ||
                           word_bonus != usual.word_bonus || at_weight != usual.at_weight;
  const bool has_limits = max_active || min_active || max_seq_len || beam_threshold != usual.beam_threshold;
  if (has_files || has_weights || has_limits || has_hotwords() || !search.empty())
    fail("of the options for searching, {} takes only --beam-size", model);
}

bool is_kenlm_binary(const std::string& path, FileSystem& fs) {
  const SourcePtr file = fs.open(path);
  return file->size() > 16 && read_range(*file, 0, 8) == "mmap lm ";
}

std::shared_ptr<const LanguageModel> open_language_model(const std::string& path, const Runtime& runtime,
                                                         FileSystem& fs) {
  if (!is_kenlm_binary(path, fs)) return read_arpa(fs, path);
  if (!runtime.load_kenlm) fail("{}: it is a KenLM binary, which the runtime cannot load", path);
  return runtime.load_kenlm(path);
}

Decoder::Decoder(DecodeOptions options, const Runtime& runtime, Context context)
    : options_(std::move(options)), context_(std::move(context)) {
  FileSystem& fs = *context_.fs;
  const DecodeOptions& o = options_;
  if (!o.search.empty() && o.search != "ctc" && o.search != "attention" && o.search != "rescoring")
    fail("the search is ctc, attention or rescoring, not {}", quote(o.search));
  if (!o.graph.empty() &&
      (!o.lm.empty() || !o.lexicon.empty() || o.n_best > 1 || o.search == "rescoring" || o.ctc_weight.value_or(0) > 0))
    fail("a graph holds its own lexicon and language model, and gives one result from one kind of scores");
  if (o.graph.empty() && (!o.words.empty() || o.acoustic_scale || o.max_active || o.min_active))
    fail("--words, --acoustic-scale, --max-active and --min-active go with --graph");
  if (o.graph.empty() && o.labels.empty() && o.label_list.empty())
    fail("the labels are not known\n  hint: give --vocab");
  if (o.has_hotwords() && !o.graph.empty()) fail("hotwords cannot be added to a graph's words");
  if (o.hotword_weight && !o.has_hotwords()) fail("--hotword-weight goes with --hotwords");
  if (!o.hotwords_file.empty())
    std::ranges::copy(read_lines(fs, o.hotwords_file), std::back_inserter(options_.hotwords));
  labels_ = o.read_labels(fs);
  if (!o.lm.empty()) lm_ = open_language_model(o.lm, runtime, fs);
  if (!o.lexicon.empty()) lexicon_ = read_lines(fs, o.lexicon);
  if (!o.graph.empty()) graph_.emplace(fs, o.graph, o.words);
}

void Decoder::fit(std::size_t width, bool has_decoder) {
  if (fitted_for_ == std::pair(width, has_decoder)) return;
  if (uses_decoder(has_decoder) && !has_decoder) fail("the {} search needs a model with a decoder", options_.search);
  const bool by_attention = uses_decoder(has_decoder) && options_.search != "rescoring";
  with_context(options_.labels.empty() ? "the labels" : options_.labels, [&] {
    // A graph knows its own blank, and a decoder has none, but may have Athena's one extra class.
    if (!graph_ && uses_ctc(has_decoder)) {
      vocabulary_ = labels_.fitted_to(width, options_.blank, context_);
    } else if (labels_.size() > 0) {
      vocabulary_ = width == labels_.size() ? labels_ : labels_.fitted_to(width, -1, context_);
    }
  });
  if (uses_decoder(has_decoder)) {
    // A class beyond the labels is Athena's start and end, whatever special labels there are.
    const auto extra = width > labels_.size() && labels_.size() > 0 ? std::optional<int>(labels_.size()) : std::nullopt;
    const auto end = extra ? extra : labels_.find({"<sos/eos>", "<eos>", "</s>"});
    if (!end)
      fail<MismatchError>(
          "no label ends a sentence, and the model has no class beyond them\n  hint: are --vocab its own?");
    end_ = *end;
    start_ = extra ? end_ : labels_.find({"<sos/eos>", "<sos>", "<s>"}).value_or(end_);
  }
  if (graph_) graph_->require_fit(width, vocabulary_);
  if (by_attention && !options_.lexicon.empty()) fail("a lexicon goes with CTC search or rescoring");
  if (by_attention && options_.has_hotwords()) fail("hotwords go with CTC search or rescoring");
  const std::string& source_of_words = options_.lexicon.empty() ? options_.lm : options_.lexicon;
  with_context(source_of_words.empty() ? "--hotwords" : source_of_words, [&] {
    if (by_attention && lm_) ngram_ = ngram_step(lm_, vocabulary_, end_);
    if (by_attention || (!lm_ && options_.lexicon.empty() && options_.hotwords.empty())) return;
    const Lexicon lexicon = options_.lexicon.empty() ? Lexicon() : read_lexicon(lexicon_, vocabulary_);
    WordWeights weights{options_.lm_weight.value_or(kWordLmWeight), lm_ ? options_.word_bonus : 0, options_.hotwords};
    weights.hotword_weight = options_.hotword_weight.value_or(weights.hotword_weight);
    words_.emplace(vocabulary_, lm_, lexicon, std::move(weights), context_);
  });
  fitted_for_ = {width, has_decoder};
}

WfstOptions Decoder::graph_options(bool for_attention) const {
  const WfstOptions usual = for_attention ? WfstOptions{10, 30, 80, 0} : WfstOptions();
  return {options_.acoustic_scale.value_or(usual.acoustic_scale),
          static_cast<float>(options_.beam.value_or(usual.beam)), options_.max_active.value_or(usual.max_active),
          options_.min_active.value_or(usual.min_active)};
}

Hypotheses Decoder::ctc(Matrix scores) const {
  if (scores.columns != fitted_for_.first)
    fail<MismatchError>("the scores are {} wide, but those before were {}", scores.columns, fitted_for_.first);
  scores = log_probabilities(std::move(scores));
  if (graph_) return {wfst_search(scores, *graph_, graph_options(false))};
  if (!words_ && options_.n_best == 1 && beam_or(1) == 1) return {ctc_greedy(scores, vocabulary_)};
  return ctc_beam_search(scores, vocabulary_,
                         {.beam = beam_or(std::max(kCtcBeam, options_.n_best)),
                          .n_best = options_.n_best,
                          .threshold = options_.beam_threshold,
                          .words = words_ ? &*words_ : nullptr});
}

std::vector<Hypotheses> Decoder::ctc_all(std::vector<Matrix> scores) {
  std::vector<Hypotheses> found(scores.size());
  if (!scores.empty()) fit(scores[0].columns, false);
  parallel_for(scores.size(), core_count(), [&](std::size_t i, std::size_t) { found[i] = ctc(std::move(scores[i])); });
  return found;
}

Hypotheses Decoder::attention(const Step& step, std::size_t limit, std::optional<Matrix> ctc_scores,
                              const Step& neural_lm) const {
  if (uses_ctc(true) && !ctc_scores)
    fail("this search needs CTC scores, and the model gives none\n  hint: set --ctc-weight 0");
  if (ctc_scores) ctc_scores = log_probabilities(*std::move(ctc_scores));
  if (options_.search == "rescoring") return rescored(step, *ctc_scores, neural_lm);
  limit = options_.max_seq_len.value_or(limit);
  Step joint = step;
  for (const Step& lm : {ngram_, neural_lm}) {
    if (lm) joint = fused(joint, lm, options_.lm_weight.value_or(kTokenLmWeight));
  }
  if (graph_) return {wfst_search(joint, end_, limit, *graph_, graph_options(true))};
  const std::size_t beam = beam_or(std::max(kAttentionBeam, options_.n_best));
  if (uses_ctc(true)) joint = with_ctc(joint, *ctc_scores, *vocabulary_.blank(), end_, *options_.ctc_weight, 2 * beam);
  // Athena's: the tokens, the start and the end.
  const auto length_with_marks = [](std::size_t length) { return static_cast<double>(length + 1); };
  Hypotheses found = beam_search(joint, {limit},
                                 {.beam = beam,
                                  .n_best = options_.n_best,
                                  .ends = {end_},
                                  .length_penalty = length_with_marks,
                                  .stops_early = true})[0];
  for (Hypothesis& hypothesis : found) hypothesis.text = vocabulary_.decode(hypothesis.tokens);
  return found;
}

Hypotheses Decoder::rescored(const Step& step, const Matrix& ctc_scores, const Step& neural_lm) const {
  const std::size_t beam = beam_or(std::max<std::size_t>(10, options_.n_best));
  Hypotheses found = ctc_beam_search(
      ctc_scores, vocabulary_,
      {.beam = beam, .n_best = beam, .threshold = options_.beam_threshold, .words = words_ ? &*words_ : nullptr});
  std::vector<Prefix> sequences;
  for (const Hypothesis& hypothesis : found)
    sequences.emplace_back(Prefix{.tokens = hypothesis.tokens}).tokens.push_back(end_);
  const std::vector<double> by_attention = score_sequences(step, sequences);
  const std::vector<double> by_lm =
      neural_lm ? score_sequences(neural_lm, sequences) : std::vector<double>(found.size());
  for (std::size_t i = 0; i < found.size(); ++i)
    found[i].score = options_.at_weight * by_attention[i] + options_.ctc_weight.value_or(0.5) * found[i].score +
                     options_.lm_weight.value_or(kTokenLmWeight) * by_lm[i];
  std::ranges::stable_sort(found, std::greater(), &Hypothesis::score);
  found.resize(std::min(found.size(), options_.n_best));
  return found;
}

Value to_value(const Hypotheses& hypotheses) {
  Value list = Value::list();
  for (const Hypothesis& hypothesis : hypotheses) {
    const Value words = Value::list();
    for (const Word& word : hypothesis.words)
      words.push_back(
          Value::map({{"word", word.text}, {"start", std::lround(word.start)}, {"end", std::lround(word.end)}}));
    list.push_back(Value::map({{"text", hypothesis.text},
                               {"score", hypothesis.score},
                               {"words", words},
                               {"tokens", Value::list_of(hypothesis.tokens)},
                               {"cut_off", hypothesis.cut_off}}));
  }
  return list;
}

}  // namespace tensorkeep
