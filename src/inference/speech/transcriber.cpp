#include "tensorkeep/inference/speech/transcriber.h"

#include <atomic>
#include <chrono>

#include "inference/networks/steps.h"
#include "inference/speech/whisper.h"
#include "io/paths.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/inference/speech/error_rates.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

/// A fault of one recording, as against one of the model.
class UnreadableError : public Error {
 public:
  using Error::Error;
};

AudioStream open_clip(const Runtime& runtime, const std::string& path, int rate) {
  if (!runtime.open_audio) fail("the runtime cannot read audio");
  return [=, open = runtime.open_audio, stream = AudioStream(), is_empty = true]() mutable {
    try {
      if (!stream) stream = open(path, rate);
      std::vector<float> block = stream();
      if (std::exchange(is_empty, false) && block.empty()) fail("it has no samples");
      if (!std::ranges::all_of(block, [](float sample) { return std::isfinite(sample); }))
        fail("its samples hold NaN or infinity");
      return block;
    } catch (const Error& error) {
      throw UnreadableError(error.what());
    }
  };
}

}  // namespace

void TranscribeOptions::read(Settings& settings) {
  network.read(settings);
  decoding.read(settings);
  front_end.read(settings);
  settings.read("global_cmvn", global_cmvn);
  settings.read("cmvn_from_test", cmvn_from_test);
  for (const auto& [name, value] : {std::pair("cmvn", &cmvn),
                                    {"train_manifest", &train_manifest},
                                    {"lm_model", &lm_model},
                                    {"lm_weights", &lm_weights},
                                    {"manifest", &manifest},
                                    {"shard", &shard},
                                    {"predict_path", &predict_path},
                                    {"label_path", &label_path}})
    settings.read(name, *value);
}

Transcriber::Transcriber(const std::string& model, TranscribeOptions options, Runtime runtime, Context context)
    : options_(std::move(options)),
      runtime_(std::move(runtime)),
      context_(std::move(context)),
      networks_(open_networks(model, options_.network, runtime_, context_)) {
  FileSystem& fs = *context_.fs;
  DecodeOptions& decoding = options_.decoding;
  if (decoding.n_best > 1) fail("a transcript is one hypothesis\n  hint: `tensorkeep decode` gives n-best lists");
  options_.front_end.complete(networks_, fs);
  if (networks_.config["model_type"] == Value("whisper")) {
    if (!decoding.lm.empty() || !decoding.lexicon.empty() || !decoding.graph.empty() || !decoding.search.empty() ||
        !options_.lm_model.empty())
      fail("{}: of the options for searching, Whisper takes only --beam", model);
    whisper_tokenizer_ = open_tokenizer(networks_, "", runtime_, fs);
    return;
  }
  if (decoding.labels.empty() && decoding.label_list.empty())
    decoding.labels = networks_.find_file(fs, {"vocab.json", "vocab", "vocab.txt", "tokens.txt", "labels.json"});
  if (decoding.labels.empty() && decoding.label_list.empty() &&
      (options_.front_end.name == "mfcc" || options_.front_end.name == "spectrogram"))
    decoding.labels = "deepspeech";
  // Hugging Face's CTC models use their padding for the blank, and Keras 2's the last class.
  if (!decoding.blank && networks_.config["pad_token_id"].is_number())
    decoding.blank = networks_.config["pad_token_id"].integer();
  if (!decoding.blank && networks_.is_keras_2 && !decoding.read_labels(fs).blank()) {
    context_.note("the blank is the last class, as in Keras 2's CTC loss; --blank gives another");
    decoding.blank = -1;
  }
  decoder_.emplace(decoding, runtime_, context_);
  if (!options_.lm_model.empty()) {
    if (!decoder_->uses_decoder(networks_.decoder != nullptr))
      fail("a neural language model goes with attention search or rescoring");
    NetworkOptions lm{.model = {options_.network.model.device, options_.network.model.threads},
                      .weights = options_.lm_weights};
    if (!lm.weights.empty() && is_run(lm.weights, context_)) lm.choice.best = 1;
    const Networks found = open_networks(options_.lm_model, lm, runtime_, context_);
    neural_lm_ = found.whole ? found.whole : found.decoder;
  }
  Matrix silence = options_.front_end.features(std::vector<float>(options_.front_end.fbank.rate), runtime_);
  std::ranges::fill(silence.values, 0);
  recognise(silence, true);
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
  cmvn_ = statistics_of(read_manifest(fs, options_.train_manifest));
  if (!options_.cmvn.empty()) fs.write(options_.cmvn, cmvn_->to_table(), false);
  context_.note(text("computed the features' statistics from {}{}", options_.train_manifest,
                     options_.cmvn.empty() ? "" : ", and wrote " + options_.cmvn));
}

Cmvn Transcriber::statistics_of(const std::vector<Clip>& clips) const {
  Cmvn cmvn;
  const FrontEnd& front_end = options_.front_end;
  for (const Clip& clip : clips) {
    context_.progress(0, 0);
    try {
      front_end.for_each_segment(open_clip(runtime_, clip.path, front_end.fbank.rate), [&](std::vector<float> samples) {
        cmvn.add(clip.speaker, front_end.features(std::move(samples), runtime_));
      });
    } catch (const UnreadableError& error) {
      // A test clip is reported when its turn comes; a gap in the training set would be kept for good.
      if (!options_.cmvn_from_test)
        fail("{}: {}, so the features' statistics cannot be computed", clip.path, error.what());
    }
  }
  return cmvn;
}

std::pair<Hypothesis, std::size_t> Transcriber::recognise(const Matrix& features, bool probing) {
  if (whisper_tokenizer_)
    return {transcribe_with_whisper(networks_, *whisper_tokenizer_, features,
                                    static_cast<std::size_t>(options_.decoding.beam.value_or(1))),
            0};
  const bool has_decoder = !networks_.whole;
  const Tensor input = options_.front_end.input_from(features);
  Network& first = networks_.first();
  const std::vector<Tensor> outputs = first.run_on(input);
  const auto memory = [&] { return first.main_output(outputs, kMemoryNames); };

  std::optional<Matrix> ctc;
  if (!has_decoder) {
    ctc = matrix_of(first.main_output(outputs, {"logits", "ctc", "prob"}));
  } else if (decoder_->uses_ctc(true) && networks_.ctc) {
    const bool takes_memory = mentions(networks_.ctc->main_port().name, kMemoryNames);
    ctc = matrix_of(
        networks_.ctc->main_output(networks_.ctc->run_on(takes_memory ? memory() : input), {"logits", "ctc"}));
  } else if (decoder_->uses_ctc(true)) {
    if (!find_output(outputs, {"ctc"}))
      fail("{}: this search needs CTC scores, and it has no graph, signature or encoder output named ctc",
           networks_.path);
    ctc = matrix_of(*find_output(outputs, {"ctc"}));
  }
  Hypotheses found;
  const std::size_t frames = ctc ? ctc->rows : 0;
  if (decoder_->uses_decoder(has_decoder) && has_decoder) {
    const Step step = graph_step(networks_.decoder, {outputs}, {{decoder_->start()}});
    const Step lm = neural_lm_ ? graph_step(neural_lm_, {}, {{decoder_->start()}}) : Step();
    if (probing) {
      Matrix scores;
      (lm ? fused(step, lm, 0) : step)({Prefix()}, scores);
      if (ctc && ctc->columns != scores.columns)
        fail<MismatchError>("{}: its decoder has {} classes, but its CTC scores {}", networks_.path, scores.columns,
                            ctc->columns);
      decoder_->fit(scores.columns, true);
    } else {
      found = decoder_->attention(step, memory().shape.at(1) + 1, std::move(ctc), lm);
    }
  } else if (probing) {
    decoder_->fit(ctc->columns, has_decoder);
  } else {
    found = decoder_->ctc(*std::move(ctc));
  }
  return {found.empty() ? Hypothesis{.cut_off = true} : found[0], frames};
}

Value Transcriber::transcribe_clip(const Clip& clip, std::size_t row) {
  const FrontEnd& front_end = options_.front_end;
  Value utterance = Value::map({{"row", row}, {"path", clip.path}});
  Value words = Value::list();
  std::vector<std::string> parts;
  double seconds = 0;
  bool cut_off = false;
  try {
    front_end.for_each_segment(open_clip(runtime_, clip.path, front_end.fbank.rate), [&](std::vector<float> samples) {
      const double length = static_cast<double>(samples.size()) / front_end.fbank.rate;
      Matrix features = front_end.features(std::move(samples), runtime_);
      if (cmvn_) cmvn_->apply(options_.global_cmvn ? "global" : clip.speaker, features);
      const auto [heard, frames] = recognise(features);
      const auto time = [&, per_frame = length / static_cast<double>(std::max<std::size_t>(frames, 1))](double frame) {
        return std::round(1000 * (seconds + frame * per_frame)) / 1000;
      };
      for (const Word& word : heard.words)
        words.push_back(Value::map({{"word", word.text}, {"start", time(word.start)}, {"end", time(word.end)}}));
      if (!heard.text.empty()) parts.push_back(heard.text);
      cut_off = cut_off || heard.cut_off;
      seconds += length;
    });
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

Value Transcriber::transcribe(std::vector<std::string> inputs) {
  if (inputs.empty() && options_.manifest.empty())
    fail("there is nothing to transcribe\n  hint: name recordings, or a manifest");
  if (inputs.empty()) inputs.push_back(options_.manifest);
  std::vector<Clip> clips;
  for (const std::string& input : inputs)
    std::ranges::move(is_manifest(input) ? read_manifest(*context_.fs, input) : std::vector{Clip{input}},
                      std::back_inserter(clips));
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
  for (const Value& utterance : utterances) {
    if (utterance["error"].truthy())
      context_.note(text("{}: cannot be read, and counts as if nothing was heard: {}", utterance["path"].str(),
                         utterance["error"].str()));
    if (utterance["cut_off"].truthy())
      context_.note(
          text("{}: cut off: the search reached its limit before the sentence's end", utterance["path"].str()));
  }
  Value result = with_totals(Value::list(std::move(utterances)), shard, seconds);
  write_for_sclite(result["utterances"], shard);
  return result;
}

void Transcriber::write_for_sclite(const Value& utterances, const Shard& shard) const {
  for (const auto& [path, field] : {std::pair(options_.predict_path, "text"), {options_.label_path, "reference"}}) {
    std::string lines;
    for (const Value& utterance : utterances.items()) {
      const std::string name = base_name(utterance["path"].str());
      lines += text("{} ({})\n", as_compared(utterance[field].str_or("")), name.substr(0, name.rfind('.')));
    }
    if (!path.empty()) context_.fs->write(shard.count > 1 ? text("{}.{}", path, shard.index) : path, lines, true);
  }
}

}  // namespace tensorkeep
