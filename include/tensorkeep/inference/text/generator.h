#pragma once

#include "tensorkeep/inference/networks/networks.h"
#include "tensorkeep/search/attention.h"

namespace tensorkeep {

/// Each is the command's option of that name.
struct TextModelOptions {
  NetworkOptions network;
  std::string vocab;
  /// If the model's files do not name them: tensor2tensor's 0 and 1.
  std::optional<int> start_id;
  std::optional<int> end_id;
  std::size_t batch_size = 16;

  void read(Settings& settings);
};

/// tensor2tensor's options, with its defaults.
struct GenerateOptions {
  std::size_t beam_size = 4;
  /// A log-probability is divided by ((5 + length) / 6) to this power.
  double alpha = 0.6;
  /// How many more tokens than its input an output may have.
  std::size_t extra_length = 100;
  bool return_beams = false;
  /// Goes on to the limit, past any end.
  bool force_decode_length = false;
  /// How many outputs to give, where `return_beams` would give all.
  std::size_t n_best = 1;

  void read(Settings& settings);
};

/// A model of text, loaded once. Use from one thread at a time.
class Generator {
 public:
  Generator(const std::string& model, TextModelOptions options, const Runtime& runtime, Context context = {});

  /// For a model with no encoder, an output is what follows its input.
  std::vector<Hypotheses> generate(const std::vector<std::string>& inputs, const GenerateOptions& options = {});

  /// For each text, its "log_probability", "tokens" and "perplexity". `sources` is empty, or has one for each.
  Value score(const std::vector<std::string>& texts, const std::vector<std::string>& sources = {});

  /// For each text, its likeliest "label", and the "probabilities" of all. Where classes do not exclude each other,
  /// "labels" lists those above one half. A regression has only "values".
  Value classify(const std::vector<std::string>& texts);

  /// Writes the attention that the decoder pays for an output, as `stem`.npz and a picture for each matrix.
  /// Throws Error if the model gives none.
  void save_attention(const std::string& input, const std::vector<int>& output, const std::string& stem, bool force);

 private:
  using Rows = std::vector<std::vector<int>>;

  std::vector<int> encode(const std::string& sentence) const;
  std::vector<int> prompt_for(const std::vector<int>& source) const;
  /// What training put before each target, where the prompt does not hold it: BART's "<s>", or NLLB's language.
  std::vector<int> opening_of(const std::string& target) const;
  std::vector<Tensor> encode_batch(const Rows& sources) const;
  Step step_for(const Rows& sources) const;
  Hypotheses search_inside(const std::vector<int>& source, const GenerateOptions& options) const;
  /// Calls `action` with the indices and the rows of each batch. Rows of like length go together.
  void for_each_batch(const Rows& rows,
                      const std::function<void(const std::vector<std::size_t>&, const Rows&)>& action) const;
  bool is_optimum() const { return !networks_.config.is_null(); }

  TextModelOptions options_;
  Context context_;
  Networks networks_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::vector<int> start_;
  std::vector<int> ends_;
  /// The most tokens that the model has positions for.
  std::size_t longest_ = 16384;
  bool has_generated_ = false;
};

}  // namespace tensorkeep
