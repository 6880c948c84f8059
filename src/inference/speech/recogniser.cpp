#include "inference/speech/recogniser.h"

#include "inference/speech/nemo_settings.h"

namespace tensorkeep {

DecodeOptions with_own_labels(const RecogniserParts& parts) {
  const Networks& networks = parts.networks;
  FileSystem& fs = *parts.context.fs;
  DecodeOptions decoding = parts.options.decoding;
  const auto has_labels = [&] { return !decoding.labels.empty() || !decoding.label_list.empty(); };
  if (is_from_nemo(networks)) {
    if (!has_labels()) decoding.label_list = nemo_settings_of(networks, fs).labels;
    decoding.blank = decoding.blank.value_or(-1);
  }
  if (!has_labels())
    decoding.labels = networks.find_file(fs, {"vocab.json", "vocab", "vocab.txt", "tokens.txt", "labels.json"});
  const std::string& front_end = parts.options.front_end.name;
  if (!has_labels() && (front_end == "mfcc" || front_end == "spectrogram")) decoding.labels = "deepspeech";
  if (!has_labels() && decoding.graph.empty())
    fail("{}: the labels are not known\n  hint: give --labels{}", networks.path,
         is_from_nemo(networks) ? ", or put the model's .nemo archive beside it" : "");
  // Hugging Face's CTC models use their padding for the blank, and Keras 2's the last class.
  if (!decoding.blank && networks.config["pad_token_id"].is_number())
    decoding.blank = networks.config["pad_token_id"].integer();
  if (!decoding.blank && networks.is_keras_2 && !decoding.read_labels(fs).blank()) {
    parts.context.note("the blank is the last class, as in Keras 2's CTC loss; --blank gives another");
    decoding.blank = -1;
  }
  return decoding;
}

Matrix without_padding(Matrix frames, const std::vector<Tensor>& outputs) {
  const Tensor* length = find_output(outputs, {"len"});
  if (!length || length->count() != 1 || !is_integer(length->dtype)) return frames;
  const float count = std::max(matrix_of(*length).values[0], 0.0F);
  frames.resize(std::min(frames.rows, static_cast<std::size_t>(count)), frames.columns);
  return frames;
}

}  // namespace tensorkeep
