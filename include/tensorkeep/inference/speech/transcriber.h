#pragma once

#include "tensorkeep/inference/speech/cmvn.h"
#include "tensorkeep/inference/speech/decoder.h"
#include "tensorkeep/inference/speech/front_end.h"
#include "tensorkeep/inference/speech/test_set.h"

namespace tensorkeep {

/// Each is the command's option of that name.
struct TranscribeOptions {
  NetworkOptions network;
  DecodeOptions decoding;
  FrontEnd front_end;

  std::string cmvn;
  bool global_cmvn = false;
  /// What `cmvn` is computed from, if that file is missing.
  std::string train_manifest;
  bool cmvn_from_test = false;

  /// A neural language model, and the run whose best weights it gets.
  std::string lm_model;
  std::string lm_weights;
  std::optional<std::size_t> lm_best;
  std::string lm_metric;

  /// Whisper's, if not those of its generation configuration.
  std::string language;
  std::string task;
  /// A token-and-duration transducer's, if its files do not say.
  std::vector<int> durations;

  /// What is transcribed if nothing else is named.
  std::string manifest;
  /// Kaldi's files, for manifests that name segments.
  std::string wav_scp;
  std::string segments;
  std::string shard;
  /// Files for the hypotheses and the references, as sclite reads them. The command has them from --config only.
  std::string predict_path;
  std::string label_path;

  void read(Settings& settings);
};

class Recogniser;

/// A speech recogniser, loaded and checked once. Use from one thread at a time.
class Transcriber {
 public:
  Transcriber(const std::string& model, TranscribeOptions options, Runtime runtime, Context context = {});

  /// Takes recordings, manifests and folders, and works on all cores. Gives what `transcribe --json` prints.
  /// A recording that cannot be read has an "error", and counts as if nothing was heard.
  Value transcribe(std::vector<std::string> inputs);
  Value transcribe_clips(const std::vector<Clip>& clips);
  /// What one input of transcribe() stands for.
  std::vector<Clip> clips_of(const std::string& input) const;

 private:
  /// Calls `action` with each segment's features, and its length in seconds. Returns the rate that they are of.
  int for_each_segment(const Clip& clip, const std::function<void(Matrix, double)>& action) const;
  Value transcribe_clip(const Clip& clip, std::size_t row);
  void note_problems(const std::vector<Value>& utterances) const;
  void prepare_cmvn();
  Cmvn statistics_of(const std::vector<Clip>& clips) const;
  void write_for_sclite(const Value& utterances, const Shard& shard) const;

  TranscribeOptions options_;
  Runtime runtime_;
  Context context_;
  std::shared_ptr<Recogniser> recogniser_;
  std::optional<Cmvn> cmvn_;
};

}  // namespace tensorkeep
