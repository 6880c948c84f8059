#include "inference/speech/whisper.h"

#include "inference/networks/steps.h"

namespace tensorkeep {

Hypothesis transcribe_with_whisper(const Networks& networks, const Tokenizer& tokenizer, const Matrix& features,
                                   std::size_t beam) {
  const Value& config = networks.config;
  const auto id = [](const Value& value) { return static_cast<int>(value.integer()); };
  std::vector<float> by_bin(features.values.size());
  for (std::size_t at = 0; at < by_bin.size(); ++at) by_bin[at] = features[at % features.rows][at / features.rows];
  const Shape shape{1, static_cast<std::int64_t>(features.columns), static_cast<std::int64_t>(features.rows)};
  Tensor hidden = networks.encoder->main_output(networks.encoder->run_on(float_tensor("", shape, std::move(by_bin))),
                                                {"last_hidden"});
  hidden.name = "encoder_hidden_states";

  std::vector<int> prompt{id(config.at("decoder_start_token_id"))};
  if (config["is_multilingual"].truthy() && !config.at("lang_to_id").entries().empty()) {
    Matrix first;
    optimum_step(networks, {hidden}, {prompt})({Prefix()}, first);
    const auto likelihood = [&](const Value::Entry& language) { return first.values.at(language.second.integer()); };
    prompt.push_back(id(std::ranges::max(config["lang_to_id"].entries(), {}, likelihood).second));
    prompt.push_back(id(config.at("task_to_id").at("transcribe")));
  }
  prompt.push_back(id(config.at("no_timestamps_token_id")));
  const auto suppressing = [&, step = optimum_step(networks, {hidden}, {prompt})](const std::vector<Prefix>& prefixes,
                                                                                  Matrix& scores) {
    step(prefixes, scores);
    for (const char* list : {"suppress_tokens", prefixes[0].tokens.empty() ? "begin_suppress_tokens" : ""}) {
      for (const Value& token : config[list].items()) {
        for (std::size_t row = 0; row < scores.rows; ++row)
          scores.values.at(row * scores.columns + token.integer()) = kImpossible;
      }
    }
  };
  const std::size_t limit = config.at("max_target_positions").integer() - prompt.size();
  const BeamOptions search{.beam = beam,
                           .ends = {id(config.at("eos_token_id"))},
                           .length_penalty = [](std::size_t length) { return static_cast<double>(length); },
                           .stops_early = true};
  Hypothesis best = beam_search(suppressing, {limit}, search)[0].at(0);
  best.text = trim(tokenizer.decode(best.tokens));
  return best;
}

}  // namespace tensorkeep
