#include "tensorkeep/inference/speech/synthesizer.h"

#include <chrono>

#include "containers/json.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "inference/audio/wav.h"
#include "inference/networks/picture.h"
#include "inference/networks/steps.h"
#include "inference/speech/piper.h"
#include "io/lines.h"
#include "io/output.h"
#include "io/paths.h"

namespace tensorkeep {
namespace {

/// One cell of a table, which no spreadsheet takes for a formula.
std::string as_cell(std::string sentence) {
  std::ranges::replace_if(sentence, [](char c) { return static_cast<unsigned char>(c) < ' '; }, ' ');
  sentence = trim(sentence);
  if (sentence.find_first_of("=+-@") == 0) sentence.insert(0, "'");
  // Spreadsheets may split at commas and semicolons too, which would start a new cell.
  static const Pattern kNeedsQuotes(R"("|[,;]\s*[-=+@])");
  return kNeedsQuotes.search(sentence) ? "\"" + replace_all(sentence, "\"", "\"\"") + "\"" : sentence;
}

std::optional<Tensor> alignment_in(const std::vector<Tensor>& outputs) {
  const auto found = std::ranges::find_if(outputs, is_attention);
  return found == outputs.end() ? std::nullopt : std::optional(*found);
}

/// A Piper voice's folder stands for its one model.
std::string voice_in(const std::string& path, FileSystem& fs) {
  std::vector<std::string> names = fs.list(path);
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(".onnx.json"); });
  return names.size() == 1 ? join_path(path, without_suffix(names[0], ".json")) : path;
}

std::vector<int> ids_of_tokens(const std::string& sentence, const Vocabulary& vocabulary) {
  std::vector<int> ids;
  for (const std::string_view token : words_of(sentence)) {
    const auto id = vocabulary.find({token});
    if (!id)
      fail("the vocabulary has no token {}\n  hint: this voice takes its tokens with spaces between, not plain text",
           quote(token));
    ids.push_back(*id);
  }
  return ids;
}

}  // namespace

std::vector<std::string> read_sentences(FileSystem& fs, const std::string& path) {
  std::optional<std::size_t> column;
  std::vector<std::string> sentences;
  for (const std::string& line : read_lines(fs, path)) {
    if (trim(line).empty()) continue;
    const auto cells = split(line, '\t');
    if (column) {
      if (cells.size() <= *column) fail("{}: the line {} has no sentence", path, quote(line));
      sentences.emplace_back(trim(cells[*column]));
      continue;
    }
    const auto found = std::ranges::find_if(
        cells, [](std::string_view cell) { return lower(trim(cell)) == "transcript" || lower(trim(cell)) == "text"; });
    if (found != cells.end()) column = found - cells.begin();
  }
  if (!column) fail("{}: it has no header with the column transcript, between tabs", path);
  return sentences;
}

void SynthesizeOptions::read(Settings& settings) {
  network.read(settings);
  vocoder.read(settings);
  settings.read("sample_rate", sample_rate);
  settings.read("vocab", vocab);
  settings.read("tokens", tokens);
  settings.read("stop_threshold", stop_threshold);
  settings.read("end_id", end_id);
  settings.read("frames_per_token", frames_per_token, 1);
  if (const Value& given = settings.take("speaker"); !given.is_null()) speaker = given.str_or(to_json(given));
}

Synthesizer::Synthesizer(const std::string& model, SynthesizeOptions options, const Runtime& runtime, Context context)
    : options_(std::move(options)),
      context_(std::move(context)),
      networks_(open_networks(voice_in(model, *context_.fs), options_.network, runtime, context_)) {
  FileSystem& fs = *context_.fs;
  if (fs.is_file(networks_.path + ".json")) piper_ = read_description(fs, networks_.path + ".json");
  if (piper_.is_null()) tokenizer_ = open_tokenizer(networks_, options_.vocab, runtime, fs);
  const Value& stated = piper_.is_null() ? networks_.config["sampling_rate"] : piper_.at("audio").at("sample_rate");
  if (stated.is_number()) {
    if (options_.sample_rate && *options_.sample_rate != stated.integer())
      fail("{}: it speaks at {} Hz, and not at {}", networks_.path, stated.integer(), *options_.sample_rate);
    options_.sample_rate = static_cast<int>(stated.integer());
  }
  if (options_.tokens && !dynamic_cast<const Vocabulary*>(tokenizer_.get()))
    fail("--tokens goes with a list of tokens as --vocab");
  // An input of unknown meaning may be the speaker's, so that is settled first.
  networks_.first().main_port();
  side_inputs(networks_.first());
}

std::vector<Tensor> Synthesizer::side_inputs(const Network& network) const {
  const std::string& name = options_.speaker;
  const Value& listed = piper_["speaker_id_map"][name];
  const std::int64_t speaker = name.empty() ? 0 : parse_int(name).value_or(listed.is_null() ? -1 : listed.integer());
  const Port* port = network.find({"speaker", "spk", "sid"});
  const std::int64_t speakers = !port                              ? 1
                                : piper_["num_speakers"].is_null() ? INT32_MAX
                                                                   : piper_["num_speakers"].integer();
  if (speaker < 0 || speaker >= speakers)
    fail("{}: it has no speaker {}{}", network.path(), quote(name),
         speakers < INT32_MAX ? text("; it has {}, from 0", speakers) : "");
  return {piper_scales(piper_), integer_tensor(port ? port->name : "", {1}, {speaker})};
}

Matrix Synthesizer::frame_by_frame(const std::vector<Tensor>& encoded, std::size_t limit, Speech& speech) {
  Network& decoder = *networks_.decoder;
  const auto& shape = history_port(decoder).shape;
  if (!shape || shape->size() != 3 || shape->back() <= 0)
    fail<MismatchError>("{}: its frames so far must have the shape [1, frames, bins]", decoder.path());
  // The first frame is silence.
  Matrix frames(1, shape->back());
  for (speech.cut_off = true; speech.cut_off && frames.rows <= limit;) {
    context_.progress(0, 0);
    const std::vector<Tensor> outputs = run_decoder(
        decoder, encoded, float_tensor("", {1, static_cast<std::int64_t>(frames.rows), shape->back()}, frames.values));
    const Matrix next = matrix_of(decoder.main_output(outputs, {"frame", "mel", "spec"}));
    const Tensor* stop = find_output(outputs, {"stop", "gate"});
    if (!stop || stop->count() == 0 || next.rows == 0 || next.columns != frames.columns)
      fail<MismatchError>("{}: it must give a frame of {} bins, and an output named stop", decoder.path(),
                          frames.columns);
    frames.resize(frames.rows + 1, frames.columns);
    std::ranges::copy(next[next.rows - 1], frames[frames.rows - 1].begin());
    speech.cut_off = !(matrix_of(*stop).values.back() > options_.stop_threshold);
    speech.alignment = alignment_in(outputs);
  }
  frames.values.erase(frames.values.begin(), frames.values.begin() + shape->back());
  --frames.rows;
  return frames;
}

std::vector<int> Synthesizer::ids_of(const std::string& sentence) const {
  if (trim(sentence).empty() || sentence.size() > limits::kSentenceBytes)
    fail("a sentence has 1 to {} bytes, and this one has {}", limits::kSentenceBytes, trim(sentence).size());
  std::vector<int> ids;
  if (options_.tokens) {
    ids = ids_of_tokens(sentence, dynamic_cast<const Vocabulary&>(*tokenizer_));
  } else {
    ids = tokenizer_ ? tokenizer_->encode(sentence, true) : piper_phonemes(sentence, piper_, context_);
  }
  if (options_.end_id) ids.push_back(*options_.end_id);
  return ids;
}

Speech Synthesizer::speak(const std::string& sentence) { return speak_ids(ids_of(sentence)); }

Speech Synthesizer::speak_ids(const std::vector<int>& ids) {
  Network& first = networks_.first();
  const std::vector<Tensor> outputs = first.run_on(id_tensor("", {ids}), side_inputs(first));
  const std::size_t limit = options_.frames_per_token * (ids.size() + 2);
  Speech speech{.rate = options_.vocoder.rate, .alignment = alignment_in(outputs)};
  Matrix spectrogram;
  if (networks_.whole) {
    const Tensor& sound = first.main_output(
        outputs, {"wav", "audio",
                  options_.vocoder.kind == "tacotron" || options_.vocoder.kind == "linear" ? "linear" : "mel", "spec"});
    spectrogram = matrix_of(sound);
    if (options_.vocoder.kind.empty() && (spectrogram.rows == 1 || spectrogram.columns == 1)) {
      if (!options_.sample_rate)
        fail("{}: it does not say at what rate it speaks\n  hint: give --sample-rate", networks_.path);
      speech.rate = *options_.sample_rate;
      speech.samples = std::move(spectrogram.values);
      return speech;
    }
    speech.cut_off = spectrogram.rows > limit;
    spectrogram.resize(std::min(spectrogram.rows, limit), spectrogram.columns);
  } else {
    spectrogram = frame_by_frame(outputs, limit, speech);
  }
  speech.samples = options_.vocoder.samples(std::move(spectrogram), options_.speaker, *context_.fs);
  return speech;
}

Value Synthesizer::write(const std::vector<std::string>& sentences, const std::string& folder, bool force) {
  if (sentences.empty()) fail("there is no sentence to speak");
  const auto put = [&](const std::string& name, std::string content) {
    OutputPlan plan;
    plan.add(join_path(folder, name), Layout(std::move(content)));
    write_output(plan, {force}, {{}, context_.fs});
    return join_path(folder, name);
  };
  if (!force && context_.fs->exists(join_path(folder, "index.tsv")))
    fail("{}: it holds speech already\n  hint: choose another folder, or replace it with --force", folder);
  // A sentence that cannot be spelled is found before any recording is written or replaced.
  std::vector<std::vector<int>> ids;
  ids.reserve(sentences.size());
  const auto begun = std::chrono::steady_clock::now();
  for (const std::string& sentence : sentences)
    ids.push_back(with_context(text("sentence {}", ids.size() + 1), [&] { return ids_of(sentence); }));
  std::chrono::duration<double> computed = std::chrono::steady_clock::now() - begun;
  std::string index = "file\tseconds\tcut_off\ttext\n";
  const Value clips = Value::list();
  double spoken = 0;
  for (std::size_t i = 0; i < sentences.size(); ++i) {
    context_.progress(0, 0);
    const std::string stem = text("{:04}", i + 1);
    const auto start = std::chrono::steady_clock::now();
    const Speech speech = with_context(text("sentence {}", i + 1), [&] { return speak_ids(ids[i]); });
    computed += std::chrono::steady_clock::now() - start;
    const double seconds = static_cast<double>(speech.samples.size()) / speech.rate;
    spoken += seconds;
    // An old index must not describe new recordings.
    if (i == 0) context_.fs->remove(join_path(folder, "index.tsv"));
    clips.push_back(Value::map(
        {{"path", put(stem + ".wav", to_wav(speech.samples, speech.rate))},
         {"text", sentences[i]},
         {"seconds", seconds},
         {"cut_off", speech.cut_off},
         {"alignment", speech.alignment ? Value(put(stem + ".png", attention_picture(*speech.alignment))) : Value()}}));
    index += text("{}.wav\t{:.3f}\t{}\t{}\n", stem, seconds, speech.cut_off ? "yes" : "no", as_cell(sentences[i]));
    if (speech.cut_off)
      context_.note(text("sentence {} is cut off: the model did not end within {} frames a token", i + 1,
                         options_.frames_per_token));
  }
  return Value::map(
      {{"index", put("index.tsv", index)}, {"rtf", computed.count() / std::max(spoken, 1e-9)}, {"clips", clips}});
}

}  // namespace tensorkeep
