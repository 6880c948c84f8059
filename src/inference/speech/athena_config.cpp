#include "tensorkeep/inference/speech/athena_config.h"

#include "containers/json.h"
#include "conventions/metrics.h"
#include "io/paths.h"
#include "runs/list.h"
#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/runs/choose.h"

namespace tensorkeep {
namespace {

class AthenaConfig {
 public:
  AthenaConfig(std::string path, const Context& context)
      : path_(std::move(path)), fs_(*context.fs), config_(parse_json(fs_.read(path_))) {}

  /// `given` wins over the file.
  Value translate(const Value& given) {
    const Value& nested = config_[config_["inference_config"].is_null() ? "decode_config" : "inference_config"];
    // Without a section of its own, the whole file is about inference.
    Settings inference(nested.is_null() && config_["model"].is_null() ? config_ : nested);
    for (const char* section : {"ckpt", "testset_config", "trainset_config", "dataset_builder"})
      inference.take(section);
    read_search(inference, given);
    read_weights(inference, given);
    for (const char* name : {"predict_path", "label_path"}) set(name, inference.take(name));
    inference.finish();
    read_data(config_["testset_config"]);
    for (const auto& [name, value] : given.entries()) set(name.str(), value);
    out_.erase("config");
    out_.erase("own_weights");
    return out_;
  }

 private:
  void set(std::string_view name, const Value& value) {
    if (!value.is_null() && value != Value("")) out_.set(name, value);
  }

  /// Athena is run from its own root, so a path may start at the working directory, or at any folder above the file.
  Value located(const Value& path) const {
    const std::string named = path.str_or("");
    if (named.empty() || named.starts_with('/') || is_url(named) || fs_.exists(named)) return path;
    std::string above = folder_of(path_);
    for (int level = 0; level < 8; ++level, above = join_path(above, "..")) {
      if (fs_.exists(join_path(above, named))) return join_path(above, named);
    }
    return path;
  }

  void read_search(Settings& inference, const Value& given) {
    const Value graph = located(inference.take("wfst_graph"));
    const std::string type = inference.take("decoder_type").str_or(graph.truthy() ? "wfst_decoder" : "");
    const Value searches = Value::map({{"", ""},
                                       {"wfst_decoder", ""},
                                       {"beam_search_decoder", "attention"},
                                       {"attention_decoder", "attention"},
                                       {"ctc_prefix_beam_search", "ctc"},
                                       {"attention_rescoring", "rescoring"}});
    if (searches[type].is_null()) fail("the decoder_type {} cannot be honoured", quote(type));
    set("search", searches[type]);
    const bool by_graph = type == "wfst_decoder" || !given["graph"].is_null();
    if (by_graph && !graph.truthy() && given["graph"].is_null()) fail("wfst_decoder needs a wfst_graph");
    // Athena's files hold the settings of every decoder, and each reads its own.
    for (const char* name : {"acoustic_scale", "max_active", "min_active", "max_seq_len"})
      set(name, by_graph ? inference.take(name) : (inference.take(name), Value()));
    for (const char* name : {"ctc_weight", "at_weight", "lm_weight"})
      set(name, by_graph ? (inference.take(name), Value()) : inference.take(name));
    const auto [cost, count] = std::pair(inference.take("wfst_beam"), inference.take("beam_size"));
    set("beam", by_graph ? cost : count.is_null() ? Value(4) : count);
    if (by_graph) set("graph", graph);
    if (by_graph) set("words", located(config_["testset_config"]["words"]));
    const std::string lm_type = inference.take("lm_type").str_or("");
    const Value lm_path = located(inference.take("lm_path"));
    if (!lm_type.empty() && ((lm_type != "ngram" && lm_type != "rnn") || !lm_path.truthy()))
      fail("the lm_type {} cannot be honoured, or has no lm_path", quote(lm_type));
    if (lm_type == "ngram") set("lm", lm_path);
    if (lm_type != "rnn" || !given["lm_weights"].is_null()) return;
    if (given["lm_model"].is_null())
      fail(
          "its language model exists only as code\n  hint: trace that once with tk.tensorflow.export, and give the "
          "result as --lm-model");
    set("lm_weights",
        with_context(lm_path.str(), [&] { return located(parse_json(fs_.read(lm_path.str())).at("ckpt")); }));
  }

  void read_weights(Settings& inference, const Value& given) {
    std::size_t count = 1;
    inference.read("model_avg_num", count);
    const Value sort_by = inference.take("sort_by");
    const Value highest_first = inference.take("sort_reverse");
    const bool by_time = inference.take("sort_by_time").truthy();
    const Value run = given["weights"].is_null() ? located(config_["ckpt"]) : given["weights"];
    if (given["own_weights"].truthy()) return;
    if (run.is_null() && count > 1) fail("model_avg_num needs a run: ckpt, or --weights");
    set("weights", run);
    if (run.is_null() || count == 0 || !given["best"].is_null() || !given["last"].is_null()) return;
    const Listing listing = list_run(fs_, run.str(), {}, Detail::kScores);
    // One checkpoint, as `watch --exec` gives it, is taken as it is.
    if (listing.entries.empty()) return;
    const std::vector<std::string> metrics = quality_metrics(listing);
    const auto has = [&](const char* name) { return std::ranges::count(metrics, name) > 0 ? Value(name) : Value(); };
    const auto usable = std::ranges::count_if(
        listing.entries, [&](const Entry& entry) { return entry.usable() && (by_time || !entry.metrics.empty()); });
    set(by_time ? "last" : "best", std::clamp<std::size_t>(usable, 1, count));
    if (by_time) return;
    set("metric", !sort_by.is_null() ? sort_by : has("CTCAccuracy").truthy() ? has("CTCAccuracy") : has("Accuracy"));
    if (!highest_first.is_null()) set("mode", highest_first.truthy() ? "max" : "min");
    // The first generation does not name its one score, and takes the highest.
    if (highest_first.is_null() && metrics.size() == 1 && !mode_from_name(metrics[0])) set("mode", "max");
  }

  void read_data(const Value& data) {
    set("manifest", located(data["data_csv"]));
    set("cmvn", located(data["cmvn_file"]));
    set("global_cmvn", data["global_cmvn"]);
    if (out_["cmvn"].truthy()) set("train_manifest", located(config_["trainset_config"]["data_csv"]));
    const std::string kind = data["text_config"]["type"].str_or("vocab");
    if (kind != "vocab" && kind != "eng_vocab" && kind != "spm")
      fail("the text_config type {} cannot be honoured", quote(kind));
    set("labels", located(data["text_config"]["model"]));
    if (data["audio_config"].is_null()) return;
    Settings audio(data["audio_config"]);
    if (const std::string type = audio.take("type").str_or("Fbank"); type != "Fbank")
      fail("the audio_config type {} cannot be honoured", quote(type));
    set("front_end", "athena");
    set("bins", 40);
    for (const auto& [theirs, ours] : {std::pair("filterbank_channel_count", "bins"),
                                       {"lower_frequency_limit", "low_hz"},
                                       {"upper_frequency_limit", "high_hz"}})
      set(ours, audio.take(theirs));
    for (const auto& [theirs, ours] : {std::pair("window_length", "window_ms"), {"frame_length", "hop_ms"}}) {
      if (const Value& seconds = audio.take(theirs); !seconds.is_null()) set(ours, 1000 * seconds.number());
    }
    set("delta_delta", audio.take("delta_delta"));
    for (const char* name : {"order", "window"}) {
      if (const Value& given = audio.take(name); !given.is_null() && given != Value(2))
        fail("the {} of delta_delta can only be 2", name);
    }
    for (const char* name : {"dither", "local_cmvn"}) {
      if (audio.take(name).truthy()) fail("the setting {} cannot be honoured", quote(name));
    }
    audio.finish();
  }

  std::string path_;
  FileSystem& fs_;
  Value config_;
  Value out_ = Value::map();
};

}  // namespace

Value with_athena_config(const Value& settings, const Context& context) {
  if (settings["config"].is_null()) return settings;
  const std::string& path = settings["config"].str();
  return with_context(path, [&] { return AthenaConfig(path, context).translate(settings); });
}

}  // namespace tensorkeep
