#include "inference/speech/recogniser.h"

#include "inference/speech/nemo_settings.h"
#include "io/paths.h"

namespace tensorkeep {

namespace {

/// A fine-tune often has a vocabulary of its own, and of the same size as its base's.
void require_fitting_padding(const DecodeOptions& decoding, const Networks& networks, FileSystem& fs) {
  const Value& padding = networks.config["pad_token_id"];
  if (decoding.labels.empty() || networks.side_folders.empty() || !padding.is_number()) return;
  if (decoding.labels == join_path(networks.side_folders[0], base_name(decoding.labels))) return;
  const std::optional<int> blank = decoding.read_labels(fs).blank();
  if (blank && *blank != padding.integer())
    fail<MismatchError>(
        "{}: its blank is {}, but the model's is {}, so that was trained with another tokenizer\n  hint: give --vocab",
        decoding.labels, *blank, padding.integer());
}

}  // namespace

DecodeOptions with_own_labels(const RecogniserParts& parts) {
  const Networks& networks = parts.networks;
  FileSystem& fs = *parts.context.fs;
  DecodeOptions decoding = parts.options.decoding;
  const auto has_labels = [&] { return !decoding.labels.empty() || !decoding.label_list.empty(); };
  if (is_from_nemo(networks)) {
    const NemoSettings settings = nemo_settings_of(networks, fs);
    if (extension_of(decoding.labels) == ".nemo")
      fail("{}: an archive gives the features' settings too\n  hint: put it, or a link to it, beside the export",
           decoding.labels);
    if (!has_labels()) decoding.label_list = settings.labels;
    if (settings.is_assumed && has_labels())
      parts.context.note(
          text("no .nemo archive lies with {}, so the features are NeMo's usual ones, with a window of {:g} ms",
               networks.path, parts.options.front_end.fbank.window_ms));
    decoding.blank = decoding.blank.value_or(-1);
  }
  if (!has_labels())
    decoding.labels =
        networks.find_file(fs, {"vocab.json", "vocab", "vocab.txt", "tokens.txt", "labels.json", "tokenizer.json"});
  if (parts.options.decoding.labels.empty()) require_fitting_padding(decoding, networks, fs);
  const std::string& front_end = parts.options.front_end.name;
  if (!has_labels() && (front_end == "mfcc" || front_end == "spectrogram")) decoding.labels = "deepspeech";
  if (!has_labels() && decoding.graph.empty())
    fail("{}: the labels are not known\n  hint: give --vocab{}", networks.path,
         is_from_nemo(networks) ? ", or put the model's .nemo archive beside it" : "");
  if (const std::string settings = networks.find_file(fs, {"language_model/attrs.json"});
      !settings.empty() && decoding.lm.empty())
    parts.context.note(text("the language model in {} is used only if its file is given as --lm", folder_of(settings)));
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
