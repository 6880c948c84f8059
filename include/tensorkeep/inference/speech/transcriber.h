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

  /// What is transcribed if nothing else is named.
  std::string manifest;
  std::string shard;
  /// Files for the hypotheses and the references, as sclite reads them. The command has them from --config only.
  std::string predict_path;
  std::string label_path;

  void read(Settings& settings);
};

/// A speech recogniser, loaded and checked once. Use from one thread at a time.
class Transcriber {
 public:
  Transcriber(const std::string& model, TranscribeOptions options, Runtime runtime, Context context = {});

  /// Takes recordings and manifests, and works on all cores. Gives what `transcribe --json` prints.
  /// A recording that cannot be read has an "error", and counts as if nothing was heard.
  Value transcribe(std::vector<std::string> inputs);

 private:
  /// The best hypothesis, and how many frames its words are counted in. `probing` only checks that the parts fit.
  std::pair<Hypothesis, std::size_t> recognise(const Matrix& features, bool probing = false);
  Value transcribe_clip(const Clip& clip, std::size_t row);
  void prepare_cmvn();
  Cmvn statistics_of(const std::vector<Clip>& clips) const;
  void write_for_sclite(const Value& utterances, const Shard& shard) const;

  TranscribeOptions options_;
  Runtime runtime_;
  Context context_;
  Networks networks_;
  std::optional<Decoder> decoder_;
  std::shared_ptr<const Tokenizer> whisper_tokenizer_;
  std::shared_ptr<Network> neural_lm_;
  std::optional<Cmvn> cmvn_;
};

}  // namespace tensorkeep
