#include "cli/shared_options.h"
#include "cli/terminal.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/forward.h"
#include "tensorkeep/tasks/freeze.h"

namespace tensorkeep::cli {
namespace {

std::vector<std::string> names_in(std::string_view list) {
  std::vector<std::string> names;
  for (const std::string_view name : split(list, ',')) {
    if (!trim(name).empty()) names.emplace_back(trim(name));
  }
  return names;
}

GraphSpec graph_from(std::string_view spelled) {
  const std::size_t equals = spelled.find('=');
  const std::size_t arrow = spelled.find("->");
  if (arrow == std::string_view::npos || equals > arrow)
    fail("--graph takes 'NAME=INPUTS->OUTPUTS', not {}", quote(spelled));
  return {std::string(trim(spelled.substr(0, equals))), names_in(spelled.substr(equals + 1, arrow - equals - 1)),
          names_in(spelled.substr(arrow + 2))};
}

std::pair<std::string, bool> switch_from(std::string_view spelled) {
  const std::size_t equals = spelled.rfind('=');
  const std::string value = equals == std::string_view::npos ? "" : lower(trim(spelled.substr(equals + 1)));
  if (value != "true" && value != "false") fail("--set takes NAME=true or NAME=false, not {}", quote(spelled));
  return {std::string(trim(spelled.substr(0, equals))), value == "true"};
}

ModelOptions model_options_from(const Arguments& arguments) {
  return {.device = arguments.has("--device") ? arguments.string("--device") : "cpu",
          .threads = static_cast<int>(arguments.integer("--threads", 1).value_or(0))};
}

FreezeOptions freeze_options_from(const Arguments& arguments) {
  FreezeOptions options{.signatures = arguments.all("--signature"),
                        .weights = arguments.string("--weights"),
                        .choice = {.best = arguments.integer("--best", 1),
                                   .last = arguments.integer("--last", 1),
                                   .criterion = criterion_from(arguments),
                                   .run = run_options_from(arguments),
                                   .edits = {.moving_averages = arguments.has("--moving-averages")}},
                        .saved_model = arguments.has("--to") && is_saved_model_format(arguments.string("--to")),
                        .force = arguments.has("--force"),
                        .check_inputs = arguments.string("--check-inputs"),
                        .check_options = model_options_from(arguments)};
  if (!options.choice.best && (arguments.has("--metric") || arguments.has("--log") || options.choice.criterion.mode))
    fail("--metric, --min, --max and --log go with --best N");
  if (arguments.has("--outputs") || arguments.has("--inputs"))
    options.graphs.push_back(
        {"", names_in(join(arguments.all("--inputs"), ",")), names_in(join(arguments.all("--outputs"), ","))});
  for (const std::string& graph : arguments.all("--graph")) options.graphs.push_back(graph_from(graph));
  for (const std::string& setting : arguments.all("--set")) options.switches.insert(switch_from(setting));
  if (arguments.has("--check") || arguments.has("--check-inputs")) options.check_with = arguments.runtime().load_model;
  return options;
}

void report(const FrozenGraph& graph) {
  print(text("wrote {}: {}, with {}", printable(graph.path), printable(graph.name),
             count_of(graph.variables, "variable")));
  Table table({"PORT", "NAME", "TENSOR", "DTYPE", "SHAPE"});
  for (const auto& [side, ports] : {std::pair("input", &graph.inputs), std::pair("output", &graph.outputs)}) {
    for (const Port& port : *ports)
      table.add({side, port.name, port.tensor, port.dtype ? std::string(name_of(*port.dtype)) : "?",
                 port.shape ? to_string(*port.shape) : "?"});
  }
  table.print();
  if (graph.fills_tables) print("it has tables, which the node init_all_tables fills");
  if (graph.difference) print(text("checked: it differs from the source by at most {:g}", *graph.difference));
}

Exit run_freeze(const Arguments& arguments, const Context& context) {
  const FreezeOptions options = freeze_options_from(arguments);
  clean_up_on_interrupt();
  try {
    const Value described = Value::list();
    for (const FrozenGraph& graph : freeze(arguments.string("PATH"), arguments.string("--output"), options, context))
      arguments.has("--json") ? described.push_back(to_value(graph)) : report(graph);
    if (arguments.has("--json")) print_json(Value::map({{"graphs", described}}));
  } catch (const CheckFailedError& error) {
    say(error.what());
    return kNo;
  }
  return kFine;
}

Exit run_forward(const Arguments& arguments, const Context& context) {
  ModelOptions options = model_options_from(arguments);
  options.signature = arguments.string("--signature");
  options.outputs = names_in(join(arguments.all("--outputs"), ","));
  const auto model = arguments.runtime().load_model(arguments.string("MODEL"), options);
  const Checkpoint outputs = forward(*model, arguments.string("--inputs"), arguments.string("--output"),
                                     {.force = arguments.has("--force")}, context);
  const Value described = Value::list();
  Table table({"OUTPUT", "DTYPE", "SHAPE"});
  for (const Tensor& tensor : outputs.tensors) {
    described.push_back(
        Value::map({{"name", tensor.name}, {"dtype", name_of(tensor.dtype)}, {"shape", Value::list_of(tensor.shape)}}));
    table.add({tensor.name, std::string(name_of(tensor.dtype)), to_string(tensor.shape)});
  }
  if (arguments.has("--json")) {
    print_json(Value::map({{"output", outputs.path}, {"tensors", described}}));
  } else {
    table.print();
    print("wrote " + printable(outputs.path));
  }
  return kFine;
}

}  // namespace

std::vector<Command> model_commands() {
  const Option outputs = repeatable(option("--outputs", "A,B", "The tensors at which the graph ends"));
  return {
      {"freeze",
       "Freeze a TensorFlow graph with its weights, or export it for serving",
       {"freeze model.ckpt-9000 --outputs logits -o model.pb",
        "freeze exported --weights runs/asr --best 3 --signature encoder --signature decoder -o graphs/",
        "freeze runs/asr --last 5 --outputs logits --to savedmodel -o serving/1"},
       Options{positional("PATH", "A SavedModel, a checkpoint with a .meta graph, or a run of those"),
               required(option("-o,--output", "OUT", "A .pb file, or a folder for several or for a SavedModel")),
               outputs,
               repeatable(option("--inputs", "A,B", "Cut the graph at these, rather than at its placeholders")),
               repeatable(option("--signature", "NAME", "A SavedModel's signature; each gives a graph")),
               repeatable(option("--graph", "NAME=IN->OUT", "One of several graphs, by its inputs and outputs")),
               repeatable(option("--set", "NAME=BOOL", "Fix a boolean placeholder; training switches are false")),
               option("--weights", "PATH", "Take the weights from this checkpoint or run"),
               option("--best", "N", "Average the run's N best"), option("--last", "N", "Average the run's N last"),
               flag("--moving-averages", "Take the weights' moving-average copies"),
               option("--to", "FORMAT", "graph, or savedmodel", {"graph", "savedmodel"}),
               flag("--check", "Run the source and the result, and write only if they agree"),
               option("--check-inputs", "FILE", "Check on these arrays, rather than random ones")} +
           runtime_options() + scoring_options() + Options{force_flag(), json_flag()},
       run_freeze},
      {"run",
       "Make one forward pass with an ONNX, TensorFlow or Keras model",
       {"run model.pb --inputs in.npz -o out.npz", "run model.onnx --inputs in.npz -o out.npz --threads 2"},
       Options{positional("MODEL", "An ONNX file, a TensorFlow graph or SavedModel, or a Keras model"),
               required(option("--inputs", "FILE", "Arrays named as the model's inputs")),
               required(option("-o,--output", "OUT", "The file for the outputs")),
               option("--signature", "NAME", "A SavedModel's signature"), outputs} +
           runtime_options() + Options{force_flag(), json_flag()},
       run_forward},
  };
}

}  // namespace tensorkeep::cli
