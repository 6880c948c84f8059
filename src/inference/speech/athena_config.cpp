#include "tensorkeep/inference/speech/athena_config.h"

#include "containers/json.h"
#include "inference/speech/athena_recipe.h"
#include "runs/list.h"

namespace tensorkeep {
namespace {

void read_language_model(AthenaRecipe& recipe, Settings& inference, bool is_ctc_search) {
  const std::string type = inference.take("lm_type").str_or("");
  const Value path = recipe.located(inference.take("lm_path"));
  std::size_t count = 1;
  inference.read("lm_nbest_avg", count);
  const bool is_neural = type == "rnn" || type == "transformer";
  if (!type.empty() && ((type != "ngram" && !is_neural) || !path.truthy()))
    fail("the lm_type {} cannot be honoured, or has no lm_path", quote(type));
  if (type == "ngram") recipe.set("lm", path);
  // Athena's CTC search takes none either.
  const Value weight = recipe.result()["lm_weight"];
  const bool is_off = weight.is_number() ? weight.number() == 0 : parse_double(weight.str_or("")) == 0.0;
  if (!is_neural || is_ctc_search || is_off) return;
  if (!recipe.is_given("lm_model"))
    fail(
        "its language model exists only as code\n  hint: trace that once with tk.tensorflow.export, and give the "
        "result as --lm-model");
  if (recipe.is_given("lm_weights")) return;
  const Value run =
      with_context(path.str(), [&] { return recipe.located(parse_json(recipe.fs().read(path.str())).at("ckpt")); });
  recipe.set("lm_weights", run);
  const Listing listing = list_run(recipe.fs(), run.str(), {}, Detail::kScores);
  const auto is_scored = [](const Entry& entry) { return entry.usable() && !entry.metrics.empty(); };
  const auto has_both_losses = [](const Entry& entry) {
    return entry.metrics.contains("AverageLoss") && entry.metrics.contains("loss");
  };
  if (std::ranges::any_of(listing.entries, has_both_losses))
    recipe.set("lm_metric", count > 1 ? "AverageLoss" : "loss");
  if (count <= 1) return;
  const auto scored = std::ranges::count_if(listing.entries, is_scored);
  recipe.set("lm_best", std::clamp<std::size_t>(scored, 1, count));
}

/// Returns the decoder_type.
std::string read_search(AthenaRecipe& recipe, Settings& inference) {
  const Value graph = recipe.located(inference.take("wfst_graph"));
  std::string type = inference.take("decoder_type").str_or(graph.truthy() ? "wfst_decoder" : "");
  const Value searches = Value::map({{"", ""},
                                     {"wfst_decoder", ""},
                                     {"beam_search_decoder", "attention"},
                                     {"attention_decoder", "attention"},
                                     {"ctc_prefix_beam_search", "ctc"},
                                     {"attention_rescoring", "rescoring"}});
  if (searches[type].is_null()) fail("the decoder_type {} cannot be honoured", quote(type));
  recipe.set("search", searches[type]);
  const bool by_graph = type == "wfst_decoder" || recipe.is_given("graph");
  if (by_graph && !graph.truthy() && !recipe.is_given("graph")) fail("wfst_decoder needs a wfst_graph");
  // Athena's files hold the settings of every decoder, and each reads its own.
  const auto pass_on_if = [&](bool is_read, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      const Value& value = inference.take(name);
      if (is_read) recipe.set(name, value);
    }
  };
  if (type == "attention_rescoring") recipe.set("ctc_weight", 0);
  pass_on_if(by_graph, {"acoustic_scale", "max_active", "min_active", "max_seq_len"});
  pass_on_if(!by_graph, {"at_weight", "lm_weight"});
  pass_on_if(!by_graph && type != "attention_decoder", {"ctc_weight"});
  // That one gives the decoder the rest of a weight of 1.
  if (const Value& share = inference.take("lm_weight");
      type == "attention_decoder" && share.is_number() && share.number() < 1)
    recipe.set("lm_weight", share.number() / (1 - share.number()));
  const auto [cost, count] = std::pair(inference.take("wfst_beam"), inference.take("beam_size"));
  recipe.set("beam", by_graph ? cost : count.is_null() ? Value(4) : count);
  if (by_graph) recipe.set("graph", graph);
  if (by_graph) recipe.set("words", recipe.located(recipe["testset_config"]["words"]));
  read_language_model(recipe, inference, type == "ctc_prefix_beam_search");
  return type;
}

void read_audio(AthenaRecipe& recipe, const Value& section) {
  Settings audio(section);
  if (const std::string type = audio.take("type").str_or("Fbank"); type != "Fbank" && type != "FbankFromLongWave")
    fail("the audio_config type {} cannot be honoured", quote(type));
  recipe.set("front_end", "athena");
  recipe.set("bins", 40);
  for (const auto& [theirs, ours] : {std::pair("filterbank_channel_count", "bins"),
                                     {"lower_frequency_limit", "low_hz"},
                                     {"upper_frequency_limit", "high_hz"},
                                     {"delta_delta", "delta_delta"}})
    recipe.set(ours, audio.take(theirs));
  for (const auto& [theirs, ours] : {std::pair("window_length", "window_ms"), {"frame_length", "hop_ms"}}) {
    if (const Value& seconds = audio.take(theirs); !seconds.is_null()) recipe.set(ours, 1000 * seconds.number());
  }
  require_usual(audio, Value::map({{"order", 2},
                                   {"window", 2},
                                   {"dither", 0},
                                   {"local_cmvn", false},
                                   {"window_type", "povey"},
                                   {"preEph_coeff", 0.97},
                                   {"remove_dc_offset", true},
                                   {"snip_edges", 1},
                                   {"raw_energy", 1},
                                   {"output_type", 1},
                                   {"is_fbank", true},
                                   {"is_log10", false},
                                   {"audio_channels", 1}}));
  audio.finish();
}

void read_test_set(AthenaRecipe& recipe, bool is_second_generation) {
  const Value& data = recipe["testset_config"];
  const std::string builder = recipe["dataset_builder"].str_or("");
  recipe.set("manifest", recipe.located(data["data_csv"]));
  recipe.set("wav_scp", recipe.located(data["wav_scp"]));
  recipe.set("segments", recipe.located(data["seg_file"]));
  // Features that are stored have been normalised as they were written.
  if (data["apply_cmvn"] != Value(false) || contains(builder, "kaldiio")) {
    recipe.set("cmvn", recipe.located(data["cmvn_file"]));
    if (data["cmvn_file"].truthy()) recipe.set("train_manifest", recipe.located(recipe["trainset_config"]["data_csv"]));
  }
  const bool is_global = data["global_cmvn"].is_null() ? is_second_generation && !builder.ends_with("batch_bins")
                                                       : data["global_cmvn"].truthy();
  recipe.set("global_cmvn", is_global || data["force_global_cmvn"].truthy());
  const auto is_own_speed = [](const Value& speed) { return speed.number() == 1; };
  if (!std::ranges::all_of(data["speed_permutation"].items(), is_own_speed) || data["spectral_augmentation"].truthy())
    fail("speed_permutation and spectral_augmentation cannot be honoured for a test set");
  const std::string kind = data["text_config"]["type"].str_or("vocab");
  if (kind != "vocab" && kind != "eng_vocab" && kind != "spm")
    fail("the text_config type {} cannot be honoured", quote(kind));
  recipe.set("labels", recipe.located(data["text_config"]["model"]));
  if (!data["audio_config"].is_null()) read_audio(recipe, data["audio_config"]);
}

Value translate_recogniser(AthenaRecipe recipe) {
  const Value& nested = recipe[recipe["inference_config"].is_null() ? "decode_config" : "inference_config"];
  if (recipe["solver_type"] == Value("tts_solver"))
    fail("it describes a voice\n  hint: give it to `tensorkeep synthesize`");
  if (recipe["model"].is_null() && !recipe["num_data_threads"].is_null())
    fail("it describes data to prepare, and no model");
  // Without a section of its own, the whole file is about inference.
  Settings inference(nested.is_null() && recipe["model"].is_null() ? recipe.whole() : nested);
  // The last three change no result.
  for (const char* name : {"ckpt", "testset_config", "trainset_config", "dataset_builder", "enable_tf_function",
                           "pre_beam_size", "inference_type"})
    inference.take(name);
  const std::string type = read_search(recipe, inference);
  inference.take("num_decoding_left_chunks");
  inference.take("simulate_streaming");
  if (const Value& chunk = inference.take("decoding_chunk_size"); !chunk.is_null() && chunk.number() > 0)
    fail(
        "the setting decoding_chunk_size cannot be honoured: the encoder hears each recording whole\n  hint: set it to "
        "-1");
  recipe.read_weights(inference);
  for (const char* name : {"predict_path", "label_path"}) recipe.set(name, inference.take(name));
  inference.finish();
  read_test_set(recipe,
                type == "attention_decoder" || type == "attention_rescoring" || type == "ctc_prefix_beam_search");
  return recipe.result();
}

}  // namespace

Value with_athena_config(const Value& settings, const Context& context) {
  if (settings["config"].is_null()) return settings;
  return with_context(settings["config"].str(),
                      [&] { return translate_recogniser(AthenaRecipe(settings, *context.fs)); });
}

}  // namespace tensorkeep
