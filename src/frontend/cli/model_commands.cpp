#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "frontend/options.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/forward.h"

namespace tensorkeep::cli {
namespace {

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
  const FreezeOptions options =
      freeze_options_from(arguments.settings(), [&] { return arguments.runtime().load_model; });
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
  const ModelOptions options = model_options_from(arguments.settings());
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
        "freeze runs/tf --last 5 --outputs logits --to savedmodel -o serving/1"},
       Options{positional("PATH", "A SavedModel, a checkpoint with a .meta graph, or a run of those"),
               required(option("-o,--output", "OUT", "A .pb file, or a folder for several or for a SavedModel")),
               outputs,
               repeatable(option("--inputs", "A,B", "Cut the graph at these, rather than at its placeholders")),
               repeatable(option("--signature", "NAME", "A SavedModel's signature; each gives a graph")),
               repeatable(option("--graph", "NAME=IN->OUT", "One of several graphs, by its inputs and outputs")),
               repeatable(option("--set", "NAME=BOOL", "Fix a boolean placeholder; training switches are false")),
               flag("--moving-averages", "Take the moving averages that the training has stored beside the weights"),
               option("--to", "FORMAT", "graph, or savedmodel", {"graph", "savedmodel"}),
               flag("--check", "Run the source and the result, and write only if they agree"),
               option("--check-inputs", "FILE", "Check on these arrays, rather than random ones")} +
           weights_options() + runtime_options() + Options{force_flag(), json_flag()},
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
