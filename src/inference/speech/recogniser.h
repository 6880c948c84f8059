#pragma once

#include "tensorkeep/inference/speech/transcriber.h"

namespace tensorkeep {

/// One kind of model with its search: from a recording's features to what was said. Several threads may call it.
class Recogniser {
 public:
  Recogniser() = default;
  Recogniser(const Recogniser&) = delete;
  Recogniser& operator=(const Recogniser&) = delete;
  virtual ~Recogniser() = default;

  struct Heard {
    Hypothesis best;
    /// How many frames its words are counted in.
    std::size_t frames = 0;
  };

  /// `input` is from the front end.
  virtual Heard recognise(const Tensor& input) = 0;
};

/// What a recogniser is made from. The recogniser keeps no reference to any of it.
struct RecogniserParts {
  const Networks& networks;
  const TranscribeOptions& options;
  const Runtime& runtime;
  const Context& context;
  /// The input for a second of silence, with which the parts are checked against each other.
  const Tensor& probe;
};

/// For CTC scores, a decoder that takes the tokens so far, or both.
std::unique_ptr<Recogniser> make_ctc_or_attention(const RecogniserParts& parts);
/// It hears up to 30 seconds, without time stamps.
std::unique_ptr<Recogniser> make_whisper(const RecogniserParts& parts);
/// For icefall's, whose decoder sees only the last tokens, and NeMo's, whose decoder is recurrent.
std::unique_ptr<Recogniser> make_transducer(const RecogniserParts& parts);

/// The options for searching, with the labels and the blank that the model's files or conventions give.
DecodeOptions with_own_labels(const RecogniserParts& parts);

/// A row for each frame of `output`, but for any that an output named as a length leaves out.
Matrix without_padding(Matrix frames, const std::vector<Tensor>& outputs);

}  // namespace tensorkeep
