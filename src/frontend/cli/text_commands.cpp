#include "containers/json.h"
#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/inference/speech/athena_config.h"
#include "tensorkeep/inference/speech/decoder.h"
#include "tensorkeep/inference/speech/synthesizer.h"
#include "tensorkeep/inference/text/generator.h"

namespace tensorkeep::cli {
namespace {

Options text_input_options() {
  return {optional(positionals("TEXT", "One input each")),
          option("--file", "FILE", "Take an input from each line that is not empty"),
          option("--vocab", "FILE", "A vocabulary or tokenizer, if none lies with the model")};
}

struct Inputs {
  std::vector<std::string> texts;
  /// For each text, the blank lines of --file just above it.
  std::vector<std::size_t> blanks_before;
};

Inputs inputs_from(const Arguments& arguments, const Context& context) {
  Inputs inputs{.texts = arguments.all("TEXT")};
  inputs.blanks_before.resize(inputs.texts.size());
  const std::string path = arguments.string("--file");
  const std::vector<std::string> lines = path.empty() ? std::vector<std::string>() : read_lines(*context.fs, path);
  for (std::size_t i = 0, blanks = 0; i < lines.size(); ++i) {
    if (!is_utf8(lines[i])) fail("{}: line {} is not UTF-8\n  hint: save the file as UTF-8", path, i + 1);
    if (trim(lines[i]).empty()) {
      ++blanks;
    } else {
      // To a tokenizer, a space at the end is a token.
      const bool is_pair =
          arguments.has("--score") && !arguments.has("--source") && std::ranges::count(lines[i], '\t') == 1;
      inputs.texts.push_back(lines[i].substr(0, lines[i].find_last_not_of(is_pair ? " " : " \t") + 1));
      inputs.blanks_before.push_back(std::exchange(blanks, 0));
    }
  }
  if (inputs.texts.empty()) fail("there is no text\n  hint: give some after MODEL, or --file");
  return inputs;
}

Value scored(Generator& generator, std::vector<std::string> texts, const Arguments& arguments) {
  std::vector<std::string> sources(texts.size(), arguments.string("--source"));
  for (std::size_t i = 0; i < texts.size() && !arguments.has("--source"); ++i) {
    const std::size_t tab = texts[i].find('\t');
    if (tab != std::string::npos)
      std::tie(sources[i], texts[i]) = std::pair(texts[i].substr(0, tab), texts[i].substr(tab + 1));
  }
  return generator.score(texts, sources);
}

std::vector<std::string> cells_for(const Value& result) {
  if (!result["perplexity"].is_null())
    return {text("{:.6f}", result["log_probability"].number()), text("{:.6f}", result["perplexity"].number())};
  std::vector<std::string> cells;
  const auto add_class = [&](const Value& label, const Value& number) {
    cells.push_back(label.str());
    cells.push_back(text("{:.6f}", number.number()));
  };
  for (const auto& [label, value] : result["values"].entries()) add_class(label, value);
  for (const Value& label : result["labels"].items()) add_class(label, result["probabilities"][label.str()]);
  if (result["labels"].is_null() && !result["label"].is_null())
    add_class(result["label"], result["probabilities"][result["label"].str()]);
  const auto& beams = result["hypotheses"].items();
  for (const Value& beam : beams) {
    cells.push_back(beam["text"].str());
    if (beams.size() > 1) cells.push_back(text("{:.4f}", beam["score"].number()));
  }
  return cells;
}

Exit run_generate(const Arguments& arguments, const Context& context) {
  const Runtime& runtime = arguments.runtime();
  if (arguments.has("--score") + arguments.has("--classify") + arguments.has("--attention") > 1 ||
      (arguments.has("--source") && !arguments.has("--score")))
    fail("give one of --score, --classify and --attention; --source goes with --score");
  Settings settings(arguments.settings());
  TextModelOptions model;
  GenerateOptions search;
  model.read(settings);
  search.read(settings);
  const auto [texts, blanks_before] = inputs_from(arguments, context);
  Generator generator(arguments.string("MODEL"), model, runtime, context);
  const bool generates = !arguments.has("--score") && !arguments.has("--classify");
  const Value results = generates                  ? Value::list()
                        : arguments.has("--score") ? scored(generator, texts, arguments)
                                                   : generator.classify(texts);
  const std::vector<Hypotheses> outputs = generates ? generator.generate(texts, search) : std::vector<Hypotheses>();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    results.push_back(
        Value::map({{"input", texts[i]}, {"text", outputs[i][0].text}, {"hypotheses", to_value(outputs[i])}}));
    if (outputs[i][0].cut_off)
      say(text("output {} is cut off: it reached its limit, which --extra-length raises", i + 1));
    if (arguments.has("--attention"))
      generator.save_attention(texts[i], outputs[i][0].tokens,
                               join_path(arguments.string("--attention"), text("{:04}", i + 1)),
                               arguments.has("--force"));
  }
  if (arguments.has("--json")) {
    print_json(Value::map({{"results", results}}));
  } else {
    // Output and input stay aligned line by line, as scoring a translation needs.
    for (std::size_t i = 0; i < texts.size(); ++i) {
      for (std::size_t blank = 0; blank < blanks_before[i]; ++blank) print("");
      print_cells(cells_for(results.item(i)));
    }
  }
  return kFine;
}

Exit run_synthesize(const Arguments& arguments, const Context& context) {
  const Runtime& runtime = arguments.runtime();
  Settings settings(with_athena_voice_config(arguments.settings(), context));
  SynthesizeOptions options;
  options.read(settings);
  const std::string manifest = settings.take("manifest").str_or("");
  const std::string folder = settings.take("output").str_or("");
  if (folder.empty()) fail("there is no folder for the recordings\n  hint: give -o DIR");
  const bool takes_manifest = !manifest.empty() && arguments.all("TEXT").empty() && !arguments.has("--file");
  const std::vector<std::string> texts =
      takes_manifest ? read_sentences(*context.fs, manifest) : inputs_from(arguments, context).texts;
  const Value written =
      Synthesizer(arguments.string("MODEL"), options, runtime, context).write(texts, folder, arguments.has("--force"));
  if (arguments.has("--json")) {
    print_json(written);
  } else {
    for (const Value& clip : written["clips"].items()) print_path(clip["path"].str());
    say(text("wrote {}; the real-time factor is {:.3g}", written["index"].str(), written["rtf"].number()));
  }
  return kFine;
}

}  // namespace

std::vector<Command> text_commands() {
  return {
      {"generate",
       "Generate, score or classify text",
       {"generate runs/t5 --best 3 'translate English to German: Good morning.'",
        "generate gpt2-onnx/ --score --file sentences.txt", "generate sst2-onnx/ --classify 'A fine film.'"},
       Options{
           positional("MODEL", "A Hugging Face folder or run, an Optimum folder, an encoder and decoder, or a graph")} +
           text_input_options() +
           Options{option("--beam-size", "N", "Hypotheses to keep: 4. 1 is greedy search"),
                   option("--alpha", "X", "Of the length penalty: 0.6"),
                   option("--extra-length", "N", "Tokens beyond the input's length: 100"),
                   option("--n-best", "N", "Give the N best, with their scores"),
                   flag("--return-beams", "Give all that the beam holds"),
                   flag("--force-decode-length", "Go on past the end, to the limit"),
                   option("--batch-size", "N", "Inputs at a time: 16"),
                   option("--start-id", "I", "The token that outputs start from"),
                   option("--end-id", "I", "The token that ends them"),
                   option("--attention", "DIR", "Save attention as arrays and pictures"),
                   flag("--score", "Give each text's log-probability and perplexity; a tab ends its source"),
                   option("--source", "TEXT", "What the scored texts answer"),
                   flag("--classify", "Give each text's class and its probability")} +
           network_options() + Options{force_flag(), json_flag()},
       run_generate},
      {"synthesize",
       "Speak text into WAV files",
       {"synthesize en_US-ljspeech-medium.onnx 'Good morning.' -o speech/",
        "synthesize exported/ --file sentences.txt --spectrogram mel --weights runs/tts --best 3 -o speech/"},
       Options{positional("MODEL", "A Piper voice, or a model that gives a waveform or a spectrogram")} +
           text_input_options() +
           Options{option("-o,--output", "DIR", "For the numbered recordings, and their index"),
                   option("--config", "FILE", "Settings in Athena's JSON; options go before them"),
                   flag("--own-weights", "Ignore the config's ckpt"),
                   flag("--tokens", "The text is the vocabulary's tokens, with spaces between"),
                   option("--stop-threshold", "X", "Above which a decoder's output stop ends a sentence: 0.5"),
                   option("--speaker", "ID", "A number, or a Piper speaker's name"),
                   option("--end-id", "I", "A token to follow each sentence"),
                   option("--frames-per-token", "N", "Where a spectrogram is cut off: 30"),
                   option("--spectrogram", "KIND", "What the model's numbers mean",
                          {"mel", "linear", "athena", "tacotron"}),
                   option("--sample-rate", "HZ", "The model's, if neither it nor --spectrogram says"),
                   option("--window", "N", "In samples"), option("--hop", "N", "In samples"),
                   option("--fft-size", "N", "In samples"), option("--low-hz", "X", "Of the mel filters"),
                   option("--high-hz", "X", "Of the mel filters"),
                   option("--cmvn", "FILE", "Means and variances to undo"),
                   option("--iterations", "N", "Of Griffin-Lim")} +
           network_options() + Options{force_flag(), json_flag()},
       run_synthesize},
  };
}

}  // namespace tensorkeep::cli
