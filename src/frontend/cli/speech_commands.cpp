#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "tensorkeep/inference/speech/athena_config.h"
#include "tensorkeep/inference/speech/error_rates.h"
#include "tensorkeep/inference/speech/transcriber.h"

namespace tensorkeep::cli {
namespace {

Options search_options() {
  return {
      option("--labels,--vocab", "FILE", "The vocabulary, or \"deepspeech\" for its 29 characters"),
      option("--blank", "I", "The blank's column, if the labels do not say; -1 is the last"),
      option("--beam-size", "N", "Hypotheses to keep; 1 is greedy search"),
      option("--beam-threshold", "X", "Drop CTC prefixes that score this much less than the best: 25"),
      option("--lm", "FILE", "An n-gram model: ARPA, gzipped or not, or a KenLM binary"),
      option("--lm-weight", "X", "What the language model's scores weigh: 0.5 for words, 0.1 for a decoder's tokens"),
      option("--word-bonus", "X", "Added for each word under --lm: 1"),
      option("--lexicon", "FILE", "The only words that may be heard"),
      repeatable(option("--hotwords", "A,B", "Words that CTC search is to favour")),
      option("--hotwords-file", "FILE", "More of them, a word or a phrase a line"),
      option("--hotword-weight", "X", "Added for each: 10"),
      option("--graph", "FST", "Search this OpenFst graph"),
      option("--words", "FILE", "The graph's words"),
      option("--beam", "X", "The cost within which the graph's paths are kept. Without a graph, as --beam-size"),
      option("--acoustic-scale", "X", "What the scores weigh against the graph"),
      option("--max-active", "N", "The most paths through the graph"),
      option("--min-active", "N", "The fewest")};
}

Exit run_decode(const Arguments& arguments, const Context& context) {
  const auto options = options_from<DecodeOptions>(arguments.settings());
  Decoder decoder(options,
                  !options.lm.empty() && is_kenlm_binary(options.lm, *context.fs) ? arguments.runtime() : Runtime(),
                  context);
  const std::vector<std::string> paths = arguments.all("SCORES");
  std::vector<Matrix> scores;
  scores.reserve(paths.size());
  for (const std::string& path : paths) scores.push_back(read_scores(path, context));
  const std::vector<Hypotheses> results = decoder.ctc_all(std::move(scores));
  const Value described = Value::list();
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].empty() && results[i][0].cut_off)
      say(text("{}: cut off: the scores end in the middle of a word, or of the graph", paths[i]));
    described.push_back(Value::map({{"path", paths[i]}, {"hypotheses", to_value(results[i])}}));
    for (const Hypothesis& hypothesis : arguments.has("--json") ? Hypotheses() : results[i])
      options.n_best > 1 ? print_cells({hypothesis.text, text("{:.4f}", hypothesis.score)}) : print(hypothesis.text);
  }
  if (arguments.has("--json")) print_json(paths.size() == 1 ? described.item(0) : Value::map({{"results", described}}));
  return kFine;
}

Exit report_transcripts(const Value& result, const Arguments& arguments) {
  const Exit status = result["unreadable"].truthy() ? kNo : kFine;
  if (arguments.has("--json")) {
    print_json(result);
    return status;
  }
  for (const Value& one : result["utterances"].items()) {
    const auto shown = [&](const char* field) { return one[field].str(); };
    const char* name = one["id"].is_null() ? "path" : "id";
    if (!one["reference"].is_null()) {
      print_cells({shown(name), text("{}/{}", one["word_errors"].integer(), one["reference_words"].integer()),
                   shown("text"), shown("reference")});
    } else {
      one["id"].is_null() ? print(shown("text")) : print_cells({shown("id"), shown("text")});
    }
  }
  if (result["wer"].is_null()) return status;
  std::vector<std::string> scores;
  for (const char* name : {"wer", "cer", "mean_wer", "mean_cer", "rtf"}) {
    if (!result[name].is_null()) scores.push_back(text("{}={:.6g}", name, result[name].number()));
  }
  say(text("{}, {} unreadable; compared in lower case, without punctuation",
           count_of(result["clips"].integer(), "clip"), result["unreadable"].integer()));
  print(join(scores, " "));
  return status;
}

Exit run_transcribe(const Arguments& arguments, const Context& context) {
  const Runtime& runtime = arguments.runtime();
  auto options = options_from<TranscribeOptions>(with_athena_config(arguments.settings(), context));
  if (options.shard.empty() && Shard::is_one_of_many()) options.shard = "auto";
  Transcriber transcriber(arguments.string("MODEL"), options, runtime, context);
  return report_transcripts(transcriber.transcribe(arguments.all("AUDIO")), arguments);
}

Exit run_merge_scores(const Arguments& arguments, const Context& context) {
  std::vector<Value> parts;
  for (const std::string& path : arguments.all("PARTS")) parts.push_back(read_description(*context.fs, path));
  return report_transcripts(merge_scores(parts), arguments);
}

}  // namespace

std::vector<Command> speech_commands() {
  return {
      {"decode",
       "Search a CTC model's scores for their text",
       {"decode scores.npy --vocab vocab.json",
        "decode scores.npy --vocab vocab.json --lm 3gram.arpa.gz --beam-size 100",
        "decode scores.npy --graph TLG.fst --words words.txt"},
       Options{positionals("SCORES", "Logits or probabilities, a row a frame")} + search_options() +
           Options{option("--n-best", "N", "Give the N best, with their scores"), json_flag()},
       run_decode},
      {"transcribe",
       "Recognise speech, and score it against references",
       {"transcribe whisper-tiny/ talk.flac --language de", "transcribe runs/wav2vec2 dev.jsonl --best 3",
        "transcribe exported/ test.csv --front-end fbank --vocab vocab --weights runs/asr --best 5",
        "transcribe exported/ --config decode.json"},
       Options{positional("MODEL", "A Hugging Face folder or run, an ONNX export, a TensorFlow graph or a Keras model"),
               optional(positionals("AUDIO", "Recordings, manifests, or folders of them")),
               option("--config", "FILE", "Settings in Athena's JSON; options go before them"),
               flag("--own-weights", "Ignore the config's ckpt"),
               option("--wav-scp", "FILE", "Kaldi's list of recordings, for a manifest that names their ids"),
               option("--segments", "FILE", "Kaldi's list of their segments, for one that names those"),
               option("--language", "CODE", "Whisper's: de, German, or auto to detect it"),
               option("--task", "TASK", "Whisper's", {"transcribe", "translate"}),
               option("--durations", "0,1,2", "A TDT transducer's, if its files do not say"),
               option("--front-end", "NAME", "The features that the model was trained on", FrontEnd::names()),
               option("--sample-rate", "HZ", "The model's: 16000, or for athena each file's own"),
               option("--bins", "N", "Filter banks, if the model does not say"),
               option("--window-ms", "X", "Of filter banks: 25"),
               option("--hop-ms", "X", "Of filter banks: 10"),
               option("--low-hz", "X", "Of filter banks: 20, or Athena's 60"),
               option("--high-hz", "X", "Of filter banks: half the rate"),
               flag("--delta-delta", "Add the filter banks' two differences in time, if the model does not say"),
               option("--fft-size", "N", "Of NeMo's features, if it is not the least that holds the window"),
               flag("--unnormalized", "NeMo's features, without their normalisation over the recording"),
               option("--cmvn", "FILE", "The features' means and variances"),
               flag("--global-cmvn", "Use everybody's, rather than each speaker's"),
               option("--train-manifest", "FILE", "Compute a missing --cmvn from these recordings"),
               flag("--cmvn-from-test", "Compute them from the recordings being transcribed"),
               option("--segment-seconds", "X", "Longer recordings are cut at quiet moments: 40"),
               option("--search", "KIND", "For a model with a decoder", {"ctc", "attention", "rescoring"})} +
           search_options() +
           Options{option("--ctc-weight", "X", "Of CTC's scores beside a decoder's"),
                   option("--at-weight", "X", "Of the decoder's, in rescoring: 1"),
                   option("--max-seq-len", "N", "The most tokens from a decoder: one a frame"),
                   option("--lm-model", "PATH", "A neural language model"),
                   option("--lm-weights", "RUN", "The run whose best checkpoint --lm-model gets"),
                   option("--lm-best", "N", "Average that run's N best instead"),
                   option("--lm-metric", "NAME", "The score that makes them best"),
                   option("--shard", "R/N", "Take every Nth row, from row R. Under a launcher, the rank decides")} +
           network_options() + Options{json_flag()},
       run_transcribe},
      {"merge-scores",
       "Join the shards of a transcribed test set into one score",
       {"merge-scores shard-*.json"},
       {positionals("PARTS", "What `transcribe --json` printed for each shard"), json_flag()},
       run_merge_scores},
  };
}

}  // namespace tensorkeep::cli
