#include "tensorkeep/inference/speech/transcriber.h"

#include <chrono>
#include <set>

#include "inference/speech/nemo_settings.h"
#include "inference/speech/recogniser.h"
#include "io/paths.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/inference/speech/error_rates.h"

namespace tensorkeep {
namespace {

constexpr int kLowestRate = 1000;

/// A fault of one recording, as against one of the model.
class UnreadableError : public Error {
 public:
  using Error::Error;
};

template <class Read>
auto reading_clip(const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    throw UnreadableError(error.what());
  }
}

int own_rate_of(const Clip& clip, const Runtime& runtime) {
  if (clip.open) return clip.own_rate;
  if (!runtime.audio_rate) fail("the runtime cannot tell a recording's rate\n  hint: give --sample-rate");
  return reading_clip([&] { return runtime.audio_rate(clip.path); });
}

AudioStream open_clip(const Clip& clip, int rate, const Runtime& runtime) {
  if (!clip.open && !(clip.is_part() ? bool(runtime.open_audio_part) : bool(runtime.open_audio)))
    fail("the runtime cannot read {}", clip.is_part() ? "parts of recordings" : "audio");
  const AudioStream stream = reading_clip([&] {
    if (clip.open) return clip.open(rate);
    return clip.is_part() ? runtime.open_audio_part(clip.path, rate, clip.start, clip.end)
                          : runtime.open_audio(clip.path, rate);
  });
  return [stream, is_empty = true]() mutable {
    return reading_clip([&] {
      std::vector<float> block = stream();
      if (std::exchange(is_empty, false) && block.empty()) fail("it has no samples");
      if (!std::ranges::all_of(block, [](float sample) { return std::isfinite(sample); }))
        fail("its samples hold NaN or infinity");
      return block;
    });
  };
}

/// Such a model has caches among its inputs, and takes a fixed number of frames at a time.
void refuse_streaming(const Network& encoder) {
  if (!encoder.stated("decode_chunk_len").empty() || encoder.find({"cache_last_channel"}))
    fail(
        "{}: it was exported for streaming, and only whole recordings are decoded\n  hint: export it without its "
        "caches",
        encoder.path());
}

std::unique_ptr<Recogniser> make_recogniser(const RecogniserParts& parts) {
  const Networks& networks = parts.networks;
  const TranscribeOptions& options = parts.options;
  const bool is_whisper = networks.config["model_type"] == Value("whisper");
  if (!is_whisper && (!options.language.empty() || !options.task.empty()))
    fail("{}: only Whisper takes --language and --task", networks.path);
  if (!networks.joiner && !options.durations.empty()) fail("{}: only a transducer takes --durations", networks.path);
  if (options.lm_model.empty() && (!options.lm_weights.empty() || options.lm_best || !options.lm_metric.empty()))
    fail("--lm-weights, --lm-best and --lm-metric go with --lm-model");
  if (!is_whisper && !networks.joiner) {
    if (networks.config["is_encoder_decoder"].truthy())
      fail("{}: of Hugging Face's models with a decoder, only Whisper is transcribed", networks.path);
    return make_ctc_or_attention(parts);
  }
  const char* kind = is_whisper ? "Whisper" : "a transducer";
  options.decoding.require_only_beam(kind);
  if (!options.lm_model.empty()) fail("of the options for searching, {} takes only --beam-size", kind);
  return is_whisper ? make_whisper(parts) : make_transducer(parts);
}

}  // namespace

void TranscribeOptions::read(Settings& settings) {
  network.read(settings);
  decoding.read(settings);
  front_end.read(settings);
  settings.read("global_cmvn", global_cmvn);
  settings.read("cmvn_from_test", cmvn_from_test);
  settings.read("lm_best", lm_best, 1);
  for (const std::string& duration : settings.names("durations"))
    Settings(Value::map({{"durations", duration}})).read("durations", durations.emplace_back());
  for (const auto& [name, value] : {std::pair("cmvn", &cmvn),
                                    {"language", &language},
                                    {"task", &task},
                                    {"wav_scp", &wav_scp},
                                    {"segments", &segments},
                                    {"train_manifest", &train_manifest},
                                    {"lm_model", &lm_model},
                                    {"lm_weights", &lm_weights},
                                    {"lm_metric", &lm_metric},
                                    {"manifest", &manifest},
                                    {"shard", &shard},
                                    {"predict_path", &predict_path},
                                    {"label_path", &label_path}})
    settings.read(name, *value);
}

Transcriber::Transcriber(const std::string& model, TranscribeOptions options, Runtime runtime, Context context)
    : options_(std::move(options)), runtime_(std::move(runtime)), context_(std::move(context)) {
  if (options_.decoding.n_best > 1)
    fail("a transcript is one hypothesis\n  hint: `tensorkeep decode` gives n-best lists");
  if (options_.wav_scp.empty() && !options_.segments.empty()) fail("--segments goes with --wav-scp");
  const Networks networks = open_networks(model, options_.network, runtime_, context_);
  refuse_streaming(networks.first());
  FrontEnd& front_end = options_.front_end;
  front_end.complete(networks, *context_.fs);
  Matrix silence = front_end.features(std::vector<float>(front_end.fbank.rate));
  std::ranges::fill(silence.values, 0);
  recogniser_ = make_recogniser({networks, options_, runtime_, context_, front_end.input_from(silence)});
  prepare_cmvn();
  if (cmvn_ && options_.global_cmvn) cmvn_->apply("global", silence);
}

void Transcriber::prepare_cmvn() {
  FileSystem& fs = *context_.fs;
  if (options_.cmvn_from_test || (options_.cmvn.empty() && options_.train_manifest.empty())) return;
  if (!options_.cmvn.empty() && fs.exists(options_.cmvn)) {
    cmvn_ = Cmvn::read(fs, options_.cmvn);
    return;
  }
  if (options_.train_manifest.empty())
    fail("{}: there is no such file\n  hint: give --train-manifest to compute it, or --cmvn-from-test", options_.cmvn);
  cmvn_ = statistics_of(clips_of(options_.train_manifest));
  if (!options_.cmvn.empty()) fs.write(options_.cmvn, cmvn_->to_table(), false);
  context_.note(text("computed the features' statistics from {}{}", options_.train_manifest,
                     options_.cmvn.empty() ? "" : ", and wrote " + options_.cmvn));
}

Cmvn Transcriber::statistics_of(const std::vector<Clip>& clips) const {
  Cmvn cmvn;
  for (const Clip& clip : clips) {
    context_.progress(0, 0);
    try {
      for_each_segment(clip, [&](const Matrix& features, double) { cmvn.add(clip.speaker, features); });
    } catch (const UnreadableError& error) {
      // A test clip is reported when its turn comes; a gap in the training set would be kept for good.
      if (!options_.cmvn_from_test)
        fail("{}: {}, so the features' statistics cannot be computed", clip.path, error.what());
    }
  }
  return cmvn;
}

int Transcriber::for_each_segment(const Clip& clip, const std::function<void(Matrix, double)>& action) const {
  FrontEnd front_end = options_.front_end;
  if (front_end.at_own_rate) front_end.fbank.rate = own_rate_of(clip, runtime_);
  const int rate = front_end.fbank.rate;
  if (rate < kLowestRate) throw UnreadableError(text("its rate is only {} Hz", rate));
  front_end.for_each_segment(open_clip(clip, rate, runtime_), [&](std::vector<float> samples) {
    const double seconds = static_cast<double>(samples.size()) / rate;
    action(front_end.features(std::move(samples)), seconds);
  });
  return rate;
}

Value Transcriber::transcribe_clip(const Clip& clip, std::size_t row) {
  Value utterance = Value::map({{"row", row}, {"path", clip.path}});
  if (!clip.id.empty()) utterance.add("id", clip.id);
  Value words = Value::list();
  std::vector<std::string> parts;
  double seconds = 0;
  bool cut_off = false;
  try {
    const int rate = for_each_segment(clip, [&](Matrix features, double length) {
      if (cmvn_) cmvn_->apply(options_.global_cmvn ? "global" : clip.speaker, features);
      const auto [heard, frames] = recogniser_->recognise(options_.front_end.input_from(features));
      const auto time = [&, per_frame = length / static_cast<double>(std::max<std::size_t>(frames, 1))](double frame) {
        return std::round(1000 * (seconds + frame * per_frame)) / 1000;
      };
      for (const Word& word : heard.words)
        words.push_back(Value::map({{"word", word.text}, {"start", time(word.start)}, {"end", time(word.end)}}));
      if (!heard.text.empty())
        parts.push_back(options_.front_end.name == "nemo" ? spaced_as_by_nemo(heard.text) : heard.text);
      cut_off = cut_off || heard.cut_off;
      seconds += length;
    });
    if (options_.front_end.at_own_rate) utterance.add("rate", rate);
  } catch (const UnreadableError& error) {
    utterance.add("error", error.what());
    std::tie(parts, words) = std::pair(std::vector<std::string>(), Value::list());
  }
  for (const auto& [name, value] :
       {Value::Entry("text", join(parts, " ")), {"seconds", seconds}, {"cut_off", cut_off}, {"words", words}})
    utterance.add(name, value);
  if (clip.reference) count_errors(utterance, *clip.reference);
  return utterance;
}

std::vector<Clip> Transcriber::clips_of(const std::string& input) const {
  FileSystem& fs = *context_.fs;
  if (!is_manifest(input) && !fs.is_directory(input)) return {Clip{.path = input}};
  std::vector<Clip> clips = read_manifest(fs, input);
  if (!options_.wav_scp.empty()) find_segments(clips, fs, options_.wav_scp, options_.segments);
  return clips;
}

Value Transcriber::transcribe(std::vector<std::string> inputs) {
  if (inputs.empty() && options_.manifest.empty())
    fail("there is nothing to transcribe\n  hint: name recordings, or a manifest");
  if (inputs.empty()) inputs.push_back(options_.manifest);
  std::vector<Clip> clips;
  for (const std::string& input : inputs) std::ranges::move(clips_of(input), std::back_inserter(clips));
  return transcribe_clips(clips);
}

Value Transcriber::transcribe_clips(const std::vector<Clip>& clips) {
  const Shard shard = Shard::parse(options_.shard);
  if (shard.count > 1)
    context_.note(text("this is shard {} of {}; `tensorkeep merge-scores` joins the shards' --json output", shard.index,
                       shard.count));
  if (options_.cmvn_from_test) cmvn_ = statistics_of(clips);

  const auto start = std::chrono::steady_clock::now();
  std::vector<Value> utterances((clips.size() + shard.count - 1 - shard.index) / shard.count);
  // The model runs one recording at a time, on its own threads, while others are read and searched.
  parallel_for(utterances.size(), core_count(), [&](std::size_t i, std::size_t worker) {
    if (worker == 0) context_.progress(0, 0);
    const std::size_t row = i * shard.count + shard.index;
    utterances[i] = with_context(clips[row].path, [&] { return transcribe_clip(clips[row], row); });
  });
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  note_problems(utterances);
  Value result = with_totals(Value::list(std::move(utterances)), shard, seconds);
  write_for_sclite(result["utterances"], shard);
  return result;
}

void Transcriber::note_problems(const std::vector<Value>& utterances) const {
  std::set<std::string> rates;
  std::size_t without_reference = 0;
  for (const Value& utterance : utterances) {
    const std::string& path = utterance["path"].str();
    if (utterance["error"].truthy())
      context_.note(text("{}: cannot be read, and counts as if nothing was heard: {}", path, utterance["error"].str()));
    if (utterance["cut_off"].truthy())
      context_.note(text("{}: cut off: the search reached its limit before the sentence's end", path));
    if (!utterance["rate"].is_null()) rates.insert(std::to_string(utterance["rate"].integer()));
    if (utterance["reference"].is_null()) ++without_reference;
  }
  if (without_reference > 0 && without_reference < utterances.size())
    context_.note(text("the error rates leave out {} without a reference", count_of(without_reference, "recording")));
  if (rates.size() > 1 || (rates.size() == 1 && !rates.contains("16000")))
    context_.note(
        text("the features are at each file's own rate, as Athena's are: {} Hz; --sample-rate resamples to the model's",
             join({rates.begin(), rates.end()}, " and ")));
}

void Transcriber::write_for_sclite(const Value& utterances, const Shard& shard) const {
  // Trying a configuration on one recording must not replace the results of its test set.
  const auto is_unscored = [](const Value& utterance) { return utterance["reference"].is_null(); };
  if (!options_.label_path.empty() && !utterances.items().empty() &&
      std::ranges::all_of(utterances.items(), is_unscored))
    return;
  for (const auto& [path, field] : {std::pair(options_.predict_path, "text"), {options_.label_path, "reference"}}) {
    std::string lines;
    for (const Value& utterance : utterances.items()) {
      const std::string name = base_name(utterance["path"].str());
      lines += text("{} ({})\n", as_words(utterance[field].str_or("")),
                    utterance["id"].str_or(name.substr(0, name.rfind('.'))));
    }
    if (!path.empty()) context_.fs->write(shard.count > 1 ? text("{}.{}", path, shard.index) : path, lines, true);
  }
}

}  // namespace tensorkeep
