#pragma once

#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/inference/networks/runtime.h"
#include "tensorkeep/search/ctc.h"
#include "tensorkeep/search/wfst.h"

namespace tensorkeep {

/// Each is the command's option of that name. docs/speech.md gives the defaults.
struct DecodeOptions {
  /// --vocab: a file, or the labels themselves.
  std::string labels;
  std::vector<std::string> label_list;
  std::optional<int> blank;
  /// "ctc", "attention" or "rescoring"; if empty, attention where there is a decoder.
  std::string search;
  /// --beam-size, a number of prefixes; with a graph --beam, a cost.
  std::optional<double> beam;
  float beam_threshold = CtcOptions().threshold;
  std::size_t n_best = 1;

  std::string lm;
  std::optional<float> lm_weight;
  float word_bonus = 1;
  std::string lexicon;
  std::vector<std::string> hotwords;
  /// Has more of them, a word or a phrase a line.
  std::string hotwords_file;
  std::optional<float> hotword_weight;

  std::string graph;
  std::string words;
  std::optional<float> acoustic_scale;
  std::optional<std::size_t> max_active;
  std::optional<std::size_t> min_active;

  std::optional<std::size_t> max_seq_len;
  std::optional<float> ctc_weight;
  float at_weight = 1;

  void read(Settings& settings);
  Vocabulary read_labels(FileSystem& fs) const;
  bool has_hotwords() const { return !hotwords.empty() || !hotwords_file.empty(); }
  /// Throws Error for any option of searching but the beam, as `model` has a search of its own.
  void require_only_beam(const std::string& model) const;
};

/// An ARPA file, or through the runtime a KenLM binary.
std::shared_ptr<const LanguageModel> open_language_model(const std::string& path, const Runtime& runtime,
                                                         FileSystem& fs);
bool is_kenlm_binary(const std::string& path, FileSystem& fs);

/// From a file of one array, a JSON list of rows, or a table of numbers.
Matrix read_scores(const std::string& path, const Context& context = {});

/// A search with its vocabulary, language model and graph, loaded once.
class Decoder {
 public:
  explicit Decoder(DecodeOptions options, const Runtime& runtime = {}, Context context = {});

  /// Checks the parts against each other, and against a model with so many classes. Call it before any search; the
  /// searches may then run on several threads.
  void fit(std::size_t width, bool has_decoder);

  /// Takes logits, probabilities or log-probabilities.
  Hypotheses ctc(Matrix scores) const;
  /// By attention, or by rescoring CTC's best. `ctc_scores` and `neural_lm` are optional.
  Hypotheses attention(const Step& step, std::size_t limit, std::optional<Matrix> ctc_scores,
                       const Step& neural_lm) const;
  /// ctc() of each, on all cores.
  std::vector<Hypotheses> ctc_all(std::vector<Matrix> scores);

  bool uses_decoder(bool has_decoder) const { return options_.search.empty() ? has_decoder : options_.search != "ctc"; }
  bool uses_ctc(bool has_decoder) const {
    return !uses_decoder(has_decoder) || options_.search == "rescoring" || options_.ctc_weight.value_or(0) > 0;
  }
  /// The token that a decoder's sequences start with; 0 before fit().
  int start() const { return start_; }

 private:
  Hypotheses rescored(const Step& step, const Matrix& ctc_scores, const Step& neural_lm) const;
  WfstOptions graph_options(bool for_attention) const;
  std::size_t beam_or(std::size_t otherwise) const {
    return options_.beam ? static_cast<std::size_t>(*options_.beam) : otherwise;
  }

  DecodeOptions options_;
  Context context_;
  Vocabulary labels_;
  std::shared_ptr<const LanguageModel> lm_;
  std::vector<std::string> lexicon_;
  std::optional<Fst> graph_;
  // Set by fit().
  std::pair<std::size_t, bool> fitted_for_;
  Vocabulary vocabulary_;
  int start_ = 0;
  int end_ = 0;
  std::optional<WordScorer> words_;
  Step ngram_;
};

Value to_value(const Hypotheses& hypotheses);

}  // namespace tensorkeep
