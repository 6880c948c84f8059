#include <cmath>

#include "formats/format.h"
#include "frontend/cli/export_report.h"
#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "frontend/options.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/shard.h"

namespace tensorkeep::cli {
namespace {

Options edit_options() {
  std::vector<std::string> writable;
  for (const Format& format : formats()) {
    if (format.write) writable.emplace_back(format.name);
  }
  return {
      option("--to", "FORMAT", join(writable, ", ") + ". For a browser, tfjs; deeplearn is its forerunner's", writable),
      option("--like", "FOLDER", "Write a model folder with this one's names, configuration and tokenizer"),
      option("--dtype", "DTYPE", "Cast the model's floats", {"float64", "float32", "float16", "bfloat16"}),
      flag("--dequantize", "Turn quantised tensors into floats, and drop their scales"),
      part_option(),
      role_option(),
      flag("--model-only", "Drop optimizer state, and unwrap containers such as state_dict"),
      repeatable(option("--keep", "RE", "Keep only tensors whose names start so. For a whole model, see --part")),
      repeatable(option("--drop", "RE", "Drop tensors whose names start so")),
      repeatable(option("--rename", "RE=TEXT", "Replace the start of names; \\1 stands for a group")),
      flag("--strip-wrappers", "Remove prefixes such as module. and _orig_mod."),
      option("--shard-size", "SIZE", "Split the output into files of at most this size, such as 2GB"),
      option("--shard", "R/N", "Do process R's share of the work, of N; auto under torchrun or srun"),
      option("--quantize", "DTYPE", "For tfjs: store floats as float16, uint16 or uint8",
             {"float16", "uint16", "uint8"}),
      option("--architecture", "FILE", "Keras: the model.json that belongs to the weights"),
      option("--cut-at", "LAYER", "Keras: end the model at this layer"),
      flag("--trim-ctc", "Keras: remove the CTC loss head and its label inputs"),
      flag("--moving-averages", "TensorFlow: give the weights the values of --part ema, and keep all else"),
      force_flag(),
      json_flag()};
}

/// Of the ranks that share an output, the first speaks for all.
bool is_silent(const SaveOptions& options) { return Shard::parse(options.shard).index > 0; }

Exit convert_and_report(const Arguments& arguments, const std::string& input, const std::string& output,
                        const Edits& edits, const SaveOptions& options, const Context& context) {
  clean_up_on_interrupt();
  if (is_silent(options)) {
    convert(input, output, edits, options, context.without_notes());
    return kFine;
  }
  ExportReport report(context, arguments.has("--json"));
  report.finish(convert(input, output, edits, options, report.context()));
  return kFine;
}

/// `average` needs -o, so those who come from there type it.
std::string output_of(const Arguments& arguments) {
  if (arguments.all("OUT").size() + arguments.all("--output").size() != 1)
    fail("give one output: after the input, or with -o");
  return arguments.string(arguments.has("OUT") ? "OUT" : "--output");
}

Exit run_convert(const Arguments& arguments, const Context& context) {
  return convert_and_report(arguments, arguments.string("IN"), output_of(arguments), edits_from(arguments.settings()),
                            save_options_from(arguments.settings()), context);
}

Exit run_split(const Arguments& arguments, const Context& context) {
  SaveOptions options = save_options_from(arguments.settings());
  options.format = "keras";
  const std::string output = output_of(arguments);
  return convert_and_report(arguments, arguments.string("MODEL"),
                            extension_of(output) == ".json" ? output : join_path(output, "model.json"),
                            edits_from(arguments.settings()), options, context);
}

Exit run_join(const Arguments& arguments, const Context& context) {
  Edits edits = edits_from(arguments.settings());
  edits.architecture = arguments.string("ARCHITECTURE");
  return convert_and_report(arguments, arguments.string("WEIGHTS"), arguments.string("--output"), edits,
                            save_options_from(arguments.settings()), context);
}

/// Of an Average or a Merge. Prints their table, unless it is for JSON that they are returned.
template <class Result>
Value report_inputs(const Result& result, bool json) {
  const Value inputs = Value::list();
  std::vector<std::string> headings{"CHECKPOINT", ">WEIGHT"};
  if (!result.metric.empty()) headings.push_back(">" + result.metric);
  Table table(headings);
  for (const Ingredient& input : result.inputs) {
    inputs.push_back(
        Value::map({{"path", input.path}, {"step", input.step}, {"weight", input.weight}, {"score", input.score}}));
    table.add({input.path, brief(input.weight), brief(input.score)});
  }
  if (!json) table.print();
  return Value::map({{"metric", result.metric.empty() ? Value() : Value(result.metric)}, {"inputs", inputs}});
}

void report_average(const Average& average, bool json, ExportReport& report) {
  const Value details = report_inputs(average, json);
  if (average.rank) {
    details.add("rank", average.rank);
    details.add("error", average.error);
  }
  report.finish(average.output, details);
}

Exit run_merge(const Arguments& arguments, const Context& context) {
  clean_up_on_interrupt();
  const SaveOptions saving = save_options_from(arguments.settings());
  ExportReport report(context, arguments.has("--json"));
  const Merge result = merge(arguments.string("BASE"), arguments.all("OTHER"), arguments.string("--output"),
                             merge_options_from(arguments.settings()), saving,
                             is_silent(saving) ? context.without_notes() : report.context());
  if (!is_silent(saving)) report.finish(result.output, report_inputs(result, arguments.has("--json")));
  return kFine;
}

Exit run_average(const Arguments& arguments, const Context& terminal) {
  clean_up_on_interrupt();
  ExportReport export_report(terminal, arguments.has("--json"));
  const Context& context = export_report.context();
  const AverageOptions options = average_options_from(arguments.settings());
  const std::vector<std::string> paths = arguments.all("PATH");
  const std::string output = arguments.string("--output");
  const SaveOptions saving = save_options_from(arguments.settings());
  const auto report = [&](const Average& average) { report_average(average, arguments.has("--json"), export_report); };
  if (arguments.has("--greedy") != arguments.has("--exec")) fail("--greedy and --exec go together");
  if (arguments.has("--greedy") && arguments.has("--follow")) fail("give either --greedy or --follow");
  if (arguments.has("--timeout") && !arguments.has("--follow")) fail("--timeout goes with --follow");
  if (arguments.has("--follow") && paths.size() != 1) fail("--follow takes one run directory");
  if (arguments.has("--follow")) {
    follow_average(paths[0], output, options, saving, arguments.seconds("--timeout").value_or(HUGE_VAL), report,
                   context);
  } else if (arguments.has("--greedy")) {
    report(greedy_average_of_runs(paths, output, command_evaluator(arguments.string("--exec"), "score", context),
                                  options, saving, context));
  } else if (is_silent(saving)) {
    average(paths, output, options, saving, context.without_notes());
  } else {
    report(average(paths, output, options, saving, context));
  }
  return kFine;
}

Options merge_edit_options() {
  Options options = edit_options();
  std::erase_if(options, [](const Option& one) {
    return contains(" --model-only --architecture --cut-at --trim-ctc ", " " + one.key() + " ");
  });
  return options;
}

Options keras_edit_options() {
  Options options = edit_options();
  std::erase_if(options, [](const Option& one) {
    return !contains(" --model-only --cut-at --trim-ctc --force --json ", " " + one.key() + " ");
  });
  return options;
}

}  // namespace

std::vector<Command> write_commands() {
  const Option output = required(option("-o,--output", "OUT", "The file or folder to write"));
  const Option same_as_out = option("-o,--output", "OUT", "The same, as an option");
  const Option may_differ =
      repeatable(option("--may-differ", "NAME", "A setting or side file that may differ between the inputs"));
  const Option alpha = option("--lora-alpha", "A", "LoRA's alpha, where no file records it");
  return {
      {"average",
       "Average checkpoints, or the best or last of a run",
       {"average runs/asr --best 5 -o model.safetensors", "average a.pt b.pt --weights 3,-1 -o mean.pt",
        "average runs/asr --best 10 --greedy --exec 'python eval.py' -o soup.pt",
        "average sweep/* --best-of-each 1 -o soup/", "average runs/lora --best 3 --rank 16 -o adapter/",
        "average runs/asr --last 8 --follow -o 'avg/{step}.safetensors'"},
       Options{positionals("PATH", "Checkpoints, or run directories"), output, option("--best", "N", "Take the N best"),
               option("--best-of-each", "N", "Take each run's N best"), option("--last", "N", "Take the run's N last"),
               option("--weights", "W,...", "One per input; for a run, from oldest to newest"),
               option("--ema", "FACTOR",
                      "Weigh each save this much of the next, such as 0.9. For a training's own EMA, see --part"),
               flag("--all-batches", "icefall's: the mean of all batches in the --last N epochs, or between two saves"),
               option("--decay", "SHAPE", "Weigh as if the learning rate had decayed: linear, cosine or sqrt",
                      {"linear", "cosine", "sqrt"}),
               option("--rank", "R", "For LoRA: the nearest adapter of this rank, rather than the exact one"), alpha,
               flag("--elementwise", "Average an adapter's tensors like any others, which is not its mean update"),
               may_differ, flag("--greedy", "Keep each of the best only if --exec says that the average improves"),
               option("--exec", "COMMAND", "The evaluator: gets a path, prints NAME=VALUE"),
               flag("--follow", "Write again whenever the run gains a checkpoint"),
               option("--timeout", "TIME", "Stop following when none has come for this long")} +
           scoring_options() + edit_options(),
       run_average},
      {"merge",
       "Merge adapters or fine-tunes into their base model",
       {"merge base/ runs/lora --best 3 -o model/", "merge base/ maths/ code/ --method ties --density 0.3 -o model/",
        "merge a/ b/ --method slerp --weights 0.7,0.3 -o model/"},
       Options{positional("BASE", "The base model; or, alone, a model with LoRA layers inside"),
               optional(positionals("OTHER", "Adapters, fine-tuned models, or runs of either")), output,
               option("--best", "N", "A run stands for the mean of its N best"),
               option("--last", "N", "A run stands for the mean of its N last"),
               option("--method", "NAME", "add (the default), ties, dare, dare-ties or slerp",
                      {"add", "ties", "dare", "dare-ties", "slerp"}),
               option("--weights", "W,...", "One for each OTHER, and for slerp first one for BASE"),
               option("--density", "D", "For ties and dare: the share of each update that is kept"),
               option("--seed", "N", "For dare"), alpha, may_differ} +
           scoring_options() + merge_edit_options(),
       run_merge},
      {"convert",
       "Write a checkpoint in another format, dtype or naming",
       {"convert last.ckpt model.safetensors --model-only --dtype bfloat16",
        "convert model.keras web --to tfjs --quantize uint8", "convert cmodel.h5 inference.h5 --trim-ctc"},
       Options{positional("IN", "Any checkpoint, model folder or run"),
               optional(positionals("OUT", "The file or folder to write")), same_as_out} +
           edit_options(),
       run_convert},
      {"split",
       "Split a Keras model into model.json and weights",
       {"split model.keras parts/"},
       Options{positional("MODEL", "A whole Keras model"),
               optional(positionals("OUT", "A folder, or the JSON file's name")), same_as_out} +
           keras_edit_options(),
       run_split},
      {"join",
       "Join a Keras architecture and weights into one model",
       {"join model.json model.weights.h5 -o model.keras"},
       Options{positional("ARCHITECTURE", "The JSON file"), positional("WEIGHTS", "The HDF5 file"), output} +
           keras_edit_options(),
       run_join},
  };
}

}  // namespace tensorkeep::cli
