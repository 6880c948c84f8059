#include <cmath>

#include "inference/speech/athena_recipe.h"
#include "tensorkeep/inference/speech/athena_config.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {
namespace {

void read_spectrogram(AthenaRecipe& recipe, const Value& section) {
  Settings audio(section);
  if (const std::string type = audio.take("type").str_or(""); type != "MelSpectrum")
    fail("the audio_config type {} cannot be honoured: a voice gives a MelSpectrum", quote(type));
  double rate = 0;
  double window = 0.025;
  double hop = 0.01;
  double low_hz = 60;
  audio.read("sample_rate", rate, 1000);
  audio.read("window_length", window);
  audio.read("frame_length", hop);
  audio.read("lower_frequency_limit", low_hz);
  if (rate == 0) fail("its audio_config has no sample_rate");
  recipe.set("spectrogram", "athena");
  recipe.set("sample_rate", rate);
  recipe.set("window", std::floor(window * rate));
  recipe.set("hop", std::floor(hop * rate));
  recipe.set("low_hz", low_hz);
  recipe.set("high_hz", audio.take("upper_frequency_limit"));
  require_usual(audio, Value::map({{"window_type", "hann"}}));
  // They say how the training's features were computed, and Athena's vocoder does not read them.
  for (const char* name : {"filterbank_channel_count", "dither", "remove_dc_offset", "preEph_coeff", "output_type",
                           "snip_edges", "raw_energy", "is_fbank", "is_log10", "delta_delta"})
    audio.take(name);
  audio.finish();
}

void read_text(AthenaRecipe& recipe, const Value& section) {
  const std::string kind = section["type"].str_or("vocab");
  if (kind != "vocab" && kind != "eng_vocab") fail("the text_config type {} cannot be honoured", quote(kind));
  const Value file = recipe.is_given("vocab") ? recipe.result()["vocab"] : recipe.located(section.at("model"));
  recipe.set("vocab", file);
  recipe.set("tokens", kind == "eng_vocab");
  recipe.set("end_id", Vocabulary::read(recipe.fs(), file.str()).find({"~"}).value_or(0));
}

Value translate_voice(AthenaRecipe recipe, const Observer& observer) {
  const Value& data = recipe["testset_config"];
  if (data["audio_config"].is_null()) fail("it has no testset_config with an audio_config");
  read_spectrogram(recipe, data["audio_config"]);
  Settings inference(recipe["inference_config"]);
  recipe.read_weights(inference);
  recipe.set("iterations", inference.take("gl_iters"));
  recipe.set("output", inference.take("output_directory"));
  if (inference.take("synthesize_from_true_fbank").truthy())
    observer.note(
        "synthesize_from_true_fbank: only the model's speech is written, and no copy of the test set's recordings");
  // Its solver takes these, and does not use them here.
  for (const char* name :
       {"clip_norm", "log_interval", "ckpt_interval_train", "ckpt_interval_dev", "enable_tf_function"})
    inference.take(name);
  inference.finish();
  Settings model(recipe["model_config"]);
  recipe.set("frames_per_token", model.take("max_output_length"));
  recipe.set("stop_threshold", model.take("end_prob"));
  recipe.set("manifest", recipe.located(data["data_csv"]));
  recipe.set("cmvn", recipe.located(data["cmvn_file"]));
  read_text(recipe, data["text_config"]);
  return recipe.result();
}

}  // namespace

Value with_athena_voice_config(const Value& settings, const Context& context) {
  if (settings["config"].is_null()) return settings;
  return with_context(settings["config"].str(),
                      [&] { return translate_voice(AthenaRecipe(settings, *context.fs), context); });
}

}  // namespace tensorkeep
