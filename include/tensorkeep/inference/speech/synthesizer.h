#pragma once

#include "tensorkeep/inference/networks/networks.h"
#include "tensorkeep/inference/speech/vocoder.h"

namespace tensorkeep {

/// Each is the command's option of that name.
struct SynthesizeOptions {
  NetworkOptions network;
  Vocoder vocoder;
  /// Of a model that gives a waveform, if its files do not say.
  std::optional<int> sample_rate;
  std::string vocab;
  /// Sentences are the vocabulary's tokens already, with spaces between.
  bool tokens = false;
  /// A token that follows each sentence.
  std::optional<int> end_id;
  /// A number, or a name that a Piper voice lists.
  std::string speaker;
  /// A spectrogram ends after so many frames for each token, whatever the model says.
  std::size_t frames_per_token = 30;
  /// A decoder has ended when its output `stop` is above this.
  float stop_threshold = 0.5;

  void read(Settings& settings);
};

/// The column "transcript" or "text" of a table with tabs, as Athena's test sets are.
std::vector<std::string> read_sentences(FileSystem& fs, const std::string& path);

struct Speech {
  std::vector<float> samples;
  int rate = 0;
  std::optional<Tensor> alignment;
  bool cut_off = false;
};

/// A speech synthesizer, loaded once. Use from one thread at a time.
class Synthesizer {
 public:
  Synthesizer(const std::string& model, SynthesizeOptions options, const Runtime& runtime, Context context = {});

  Speech speak(const std::string& sentence);

  /// Writes 0001.wav and so on, their alignments' pictures, and last index.tsv. Gives what `synthesize --json` prints.
  Value write(const std::vector<std::string>& sentences, const std::string& folder, bool force);

 private:
  std::vector<int> ids_of(const std::string& sentence) const;
  Speech speak_ids(const std::vector<int>& ids);
  std::vector<Tensor> side_inputs(const Network& network) const;
  Matrix frame_by_frame(const std::vector<Tensor>& encoded, std::size_t limit, Speech& speech);

  SynthesizeOptions options_;
  Context context_;
  Networks networks_;
  Value piper_;
  std::shared_ptr<const Tokenizer> tokenizer_;
};

}  // namespace tensorkeep
