#include "inference/networks/steps.h"
#include "inference/speech/recogniser.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

std::shared_ptr<Network> open_neural_lm(const RecogniserParts& parts) {
  const TranscribeOptions& options = parts.options;
  NetworkOptions lm{.model = {options.network.model.device, options.network.model.threads},
                    .weights = options.lm_weights};
  if (!lm.weights.empty() && is_run(lm.weights, parts.context)) lm.choice.best = options.lm_best.value_or(1);
  if (options.lm_best && !lm.choice.best) fail("--lm-best needs a run as --lm-weights");
  if (lm.choice.best) lm.choice.criterion.metric = options.lm_metric;
  const Networks found = open_networks(options.lm_model, lm, parts.runtime, parts.context);
  if (!found.config.is_null())
    fail("{}: a Hugging Face model has tokens of its own, and a language model here must have the recogniser's",
         options.lm_model);
  return found.whole ? found.whole : found.decoder;
}

class CtcOrAttention final : public Recogniser {
 public:
  explicit CtcOrAttention(const RecogniserParts& parts)
      : networks_(parts.networks),
        time_axis_(parts.options.front_end.time_axis()),
        has_decoder_(!networks_.whole),
        decoder_(with_own_labels(parts), parts.runtime, parts.context) {
    if (!parts.options.lm_model.empty()) {
      if (!decoder_.uses_decoder(has_decoder_)) fail("a neural language model goes with attention search or rescoring");
      neural_lm_ = open_neural_lm(parts);
    }
    fit(parts.probe);
  }

  Heard recognise(const Tensor& input) override {
    const std::vector<Tensor> outputs = networks_.first().run_on(input, {}, time_axis_);
    std::optional<Matrix> ctc = ctc_scores(input, outputs);
    const std::size_t frames = ctc ? ctc->rows : 0;
    const Hypotheses found =
        searches_decoder()
            ? decoder_.attention(decoder_step(outputs), memory_in(outputs).shape.at(1) + 1, std::move(ctc), lm_step())
            : decoder_.ctc(*std::move(ctc));
    return {found.empty() ? Hypothesis{.cut_off = true} : found[0], frames};
  }

 private:
  bool searches_decoder() const { return has_decoder_ && decoder_.uses_decoder(true); }
  const Tensor& memory_in(const std::vector<Tensor>& outputs) const {
    return networks_.first().main_output(outputs, kMemoryNames);
  }
  Step decoder_step(const std::vector<Tensor>& outputs) const {
    return graph_step(networks_.decoder, {outputs}, {{decoder_.start()}});
  }
  Step lm_step() const { return neural_lm_ ? graph_step(neural_lm_, {}, {{decoder_.start()}}) : Step(); }

  /// Nothing if the search needs none.
  std::optional<Matrix> ctc_scores(const Tensor& input, const std::vector<Tensor>& outputs) const {
    if (!has_decoder_)
      return without_padding(matrix_of(networks_.whole->main_output(outputs, {"logits", "ctc", "prob"})), outputs);
    if (!decoder_.uses_ctc(true)) return std::nullopt;
    if (networks_.ctc) {
      const bool takes_memory = mentions(networks_.ctc->main_port().name, kMemoryNames);
      return matrix_of(networks_.ctc->main_output(networks_.ctc->run_on(takes_memory ? memory_in(outputs) : input),
                                                  {"logits", "ctc"}));
    }
    if (!find_output(outputs, {"ctc"}))
      fail("{}: this search needs CTC scores, and it has no graph, signature or encoder output named ctc",
           networks_.path);
    return matrix_of(*find_output(outputs, {"ctc"}));
  }

  void fit(const Tensor& probe) {
    const std::vector<Tensor> outputs = networks_.first().run_on(probe, {}, time_axis_);
    const std::optional<Matrix> ctc = ctc_scores(probe, outputs);
    if (!searches_decoder()) return decoder_.fit(ctc->columns, has_decoder_);
    Matrix scores;
    const Step step = neural_lm_ ? fused(decoder_step(outputs), lm_step(), 0) : decoder_step(outputs);
    step({Prefix()}, scores);
    if (ctc && ctc->columns != scores.columns)
      fail<MismatchError>("{}: its decoder has {} classes, but its CTC scores {}", networks_.path, scores.columns,
                          ctc->columns);
    decoder_.fit(scores.columns, true);
  }

  Networks networks_;
  std::size_t time_axis_;
  bool has_decoder_;
  Decoder decoder_;
  std::shared_ptr<Network> neural_lm_;
};

}  // namespace

std::unique_ptr<Recogniser> make_ctc_or_attention(const RecogniserParts& parts) {
  return std::make_unique<CtcOrAttention>(parts);
}

}  // namespace tensorkeep
