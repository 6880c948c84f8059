#include "tensorkeep/tasks/freeze.h"

#include "core/numbers.h"
#include "formats/tf/checkpoint.h"
#include "formats/tf/moving_averages.h"
#include "graph/saved_model.h"
#include "io/scratch_folder.h"
#include "tasks/output_format.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/compare.h"
#include "tensorkeep/tasks/forward.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

constexpr Tolerance kCheckTolerance{1e-5, 1e-4};

/// A graph, and the checkpoint that comes with it, if one does.
struct SourceModel {
  std::string graph_path;
  tf::GraphFile file;
  std::optional<Checkpoint> variables;

  std::string separate_checkpoint() const {
    return variables && !base_name(graph_path).starts_with("saved_model.pb") ? variables->path : "";
  }
};

SourceModel open_model(const std::string& path, const Context& context) {
  Checkpoint opened = open(path, context);
  const auto* origin = opened.origin_as<tf::CheckpointOrigin>();
  if (opened.format == graph_format().name) return {opened.path, tf::GraphFile::open(*context.fs, opened.path)};
  if (!origin)
    fail("{}: this is a {} checkpoint, and only TensorFlow graphs are frozen", opened.path, opened.description);
  std::string graph_path = origin->graph_path;
  // An Estimator writes one graph for the whole run.
  if (const std::string shared = join_path(folder_of(opened.path), "graph.pbtxt");
      graph_path.empty() && context.fs->is_file(shared))
    graph_path = shared;
  if (graph_path.empty()) {
    fail(
        "{}: it has weights but no graph\n  hint: trace the model once with tk.tensorflow.export, and freeze that with "
        "--weights {}",
        opened.path, path);
  }
  return {graph_path, tf::GraphFile::open(*context.fs, graph_path), std::move(opened)};
}

bool averages(const AverageOptions& choice) { return choice.best || choice.last || choice.ema; }

Checkpoint choose_weights(const std::string& path, const SourceModel& source, const FreezeOptions& options,
                          const Context& context) {
  const AverageOptions& choice = options.choice;
  if (averages(choice)) {
    // The graph takes only what it needs, so counts of the checkpoints' other tensors would mislead.
    Context without_tallies = context;
    without_tallies.on_tally = [](const Tally&) {};
    return note_inputs(averaged({options.weights.empty() ? path : options.weights}, choice, without_tallies), context);
  }
  if (options.weights.empty())
    return restructure(source.variables.value_or(Checkpoint{.path = source.graph_path}), choice.edits, context);
  return open_edited(options.weights, choice.edits, context);
}

std::vector<tf::Ends> choose_ends(const SourceModel& source, const FreezeOptions& options) {
  std::vector<tf::Ends> signatures = tf::signatures_of(source.file.meta_graph);
  std::vector<std::string> names;
  names.reserve(signatures.size());
  for (const tf::Ends& signature : signatures) names.push_back(signature.name);
  std::vector<tf::Ends> chosen;
  for (const std::string& name : options.signatures) {
    const auto found = std::ranges::find(signatures, name, &tf::Ends::name);
    if (found == signatures.end())
      fail("there is no signature {}\n  hint: it has {}", quote(name),
           names.empty() ? "none; give --outputs" : some_of(names, 20));
    chosen.push_back(*found);
  }
  for (const GraphSpec& graph : options.graphs) {
    if (graph.outputs.empty()) fail("--inputs goes with --outputs");
    tf::Ends& ends = chosen.emplace_back(tf::Ends{graph.name.empty() ? "serving_default" : graph.name});
    for (const std::string& input : graph.inputs)
      ends.inputs.push_back({.name = without_suffix(input, ":0"), .tensor = input});
    for (const std::string& output : graph.outputs)
      ends.outputs.push_back({.name = without_suffix(output, ":0"), .tensor = output});
  }
  if (!chosen.empty()) return chosen;
  if (signatures.size() == 1 || (options.saved_model && !signatures.empty())) return signatures;
  if (!signatures.empty())
    fail("it has several signatures\n  hint: give --signature one or more of {}", some_of(names, 20));
  fail("it does not say what its outputs are\n  hint: give --outputs; {}", tf::suggest_outputs(source.file.graph()));
}

void note_moving_averages(const tf::Weights& weights, bool chosen, const Observer& observer) {
  const std::size_t count = tf::moving_average_copies(weights.checkpoint()).size();
  if (count == 0) return;
  observer.note(chosen ? text("took the moving averages of {}; without --moving-averages, the raw weights are taken",
                              count_of(count, "weight"))
                       : text("took the raw weights, though {} moving-average copies; --moving-averages takes those",
                              count == 1 ? "1 has" : text("{} have", count)));
}

std::string file_name_for(const std::string& signature) {
  if (signature.empty() || signature.starts_with('.') ||
      signature.find_first_of(std::string("/\\\0", 3)) != std::string::npos) {
    fail("the name {} cannot be a file's\n  hint: freeze it alone, to a .pb file", quote(signature));
  }
  return signature + ".pb";
}

/// Runs the source and the result on the same inputs.
class Checker {
 public:
  Checker(const SourceModel& source, const tf::Weights& weights, const FreezeOptions& options,
          const std::string& output, const Context& context)
      : source_(source),
        options_(options),
        scratch_(*context.fs, output),
        context_(context.without_notes()),
        checkpoint_(source.separate_checkpoint()) {
    if (options.weights.empty() && !averages(options.choice) && !options.choice.edits.moving_averages) return;
    // The source restores itself, from a checkpoint that has its own keys and the chosen values.
    Checkpoint values = source.variables.value_or(weights.checkpoint());
    for (Tensor& tensor : values.tensors) {
      const Tensor* chosen = weights.find(tensor.name);
      if (chosen && chosen->shape == tensor.shape && is_float(chosen->dtype) == is_float(tensor.dtype)) {
        tensor.source = converted(chosen->source, chosen->dtype, tensor.dtype, tensor.name);
        tensor.strings = chosen->strings;
      }
    }
    checkpoint_ = save(values, scratch_.path_of("weights"), {.format = "tf"}, context_);
  }

  std::string trial_path(const std::string& name) const { return scratch_.path_of(name); }

  double difference(const std::string& result_path, const tf::Ends& asked, const tf::Ends& ends,
                    const std::map<std::string, Tensor>& switches) const {
    std::vector<Tensor> feeds = options_.check_inputs.empty()
                                    ? random_inputs(ends.inputs)
                                    : fit_inputs(open(options_.check_inputs, context_), ends.inputs, true);
    const auto tensor_of = [](const tf::Ends& holder, const std::string& name) {
      const auto port = std::ranges::find(holder.inputs, name, &Port::name);
      return tf::Ref::parse(port == holder.inputs.end() ? name : port->tensor).tensor();
    };
    const auto outputs_of = [&](const std::string& path, const tf::Ends& holder, std::vector<Tensor> inputs,
                                const std::string& checkpoint) {
      ModelOptions how = options_.check_options;
      how.checkpoint = checkpoint;
      how.without_rewrites = true;
      for (Tensor& input : inputs) how.inputs.push_back(input.name = tensor_of(holder, input.name));
      for (const Port& port : holder.outputs) how.outputs.push_back(tf::Ref::parse(port.tensor).tensor());
      const std::vector<Tensor> fetched = options_.check_with(path, how)->run(inputs);
      Checkpoint outputs;
      for (std::size_t i = 0; i < how.outputs.size(); ++i) {
        const auto found = std::ranges::find(fetched, how.outputs[i], &Tensor::name);
        if (found == fetched.end()) fail("{}: the runtime did not give {}", path, quote(how.outputs[i]));
        outputs.tensors.emplace_back(*found).name = holder.outputs[i].name;
      }
      return outputs;
    };
    const Checkpoint ours = outputs_of(result_path, ends, feeds, "");
    for (const auto& [name, value] : switches) {
      feeds.push_back(value);
      feeds.back().name = name;
    }
    double largest = 0;
    for (const TensorPair& pair :
         compare(ours, outputs_of(source_.graph_path, asked, feeds, checkpoint_), kCheckTolerance).pairs) {
      if (pair.differs()) {
        fail<CheckFailedError>(
            "{}: the result's output {} differs from the source's{}, so nothing was written\n  hint: an output that "
            "draws random numbers cannot be checked",
            ends.name, quote(pair.first.name),
            pair.comparable ? text(" by up to {:g}", pair.distance.largest) : " in shape");
      }
      largest = std::max(largest, pair.distance.largest);
    }
    return largest;
  }

 private:
  const SourceModel& source_;
  const FreezeOptions& options_;
  ScratchFolder scratch_;
  Context context_;
  std::string checkpoint_;
};

}  // namespace

std::vector<FrozenGraph> freeze(const std::string& model, const std::string& output, const FreezeOptions& options,
                                const Context& context) {
  FileSystem& fs = *context.fs;
  const Context quiet = context.without_notes();
  const SourceModel source = open_model(model, averages(options.choice) || !options.weights.empty() ? quiet : context);
  const std::vector<tf::Ends> all_ends = with_context(source.graph_path, [&] { return choose_ends(source, options); });
  const tf::Weights weights(choose_weights(model, source, options, context),
                            source.variables ? &*source.variables : nullptr);
  note_moving_averages(weights, options.choice.edits.moving_averages, context);
  const auto read_asset = [&](const std::string& name) {
    return fs.read(path_inside(join_path(folder_of(source.graph_path), "assets"), name));
  };
  const tf::Cutting cutting{source.file, weights, read_asset, options.switches, context};
  const bool to_folder = all_ends.size() > 1 || names_a_folder(output, fs);
  if (to_folder && extension_of(output) == ".pb")
    fail("{}: several graphs are written to a folder, not to one file", output);
  std::optional<Checker> checker;
  if (options.check_with) checker.emplace(source, weights, options, output, context);

  OutputPlan plan;
  std::vector<FrozenGraph> frozen;
  // A SavedModel holds all the graphs as one; frozen graphs are each cut on their own.
  for (std::size_t first = 0; first < all_ends.size(); first = frozen.size()) {
    const std::vector<tf::Ends> group = options.saved_model ? all_ends : std::vector{all_ends[first]};
    const tf::Inference inference =
        with_context(source.graph_path, [&] { return tf::cut_for_inference(cutting, group, !options.saved_model); });
    const auto add_to = [&](OutputPlan& to, const std::string& path) {
      if (options.saved_model) {
        to = tf::plan_saved_model(inference, path);
      } else {
        to.add(path, Layout(tf::serialise(inference.graph)));
      }
    };
    const std::string path =
        to_folder && !options.saved_model ? join_path(output, file_name_for(group[0].name)) : output;
    if (std::ranges::count(frozen, path, &FrozenGraph::path) > 0) fail("two graphs are named {}", quote(group[0].name));
    add_to(plan, path);
    const std::string trial = checker ? checker->trial_path(std::to_string(first)) : "";
    if (checker) {
      OutputPlan trial_plan;
      add_to(trial_plan, trial);
      write_output(trial_plan, {}, context);
    }
    for (std::size_t i = 0; i < group.size(); ++i) {
      const tf::Ends& ends = inference.ends[i];
      frozen.push_back(
          {ends.name, path, ends.inputs, ends.outputs, inference.variables.size(), inference.fills_tables});
      if (checker) frozen.back().difference = checker->difference(trial, group[i], ends, inference.switches);
    }
  }
  Overwrite overwrite{options.force, weights.checkpoint().files};
  overwrite.inputs.push_back(source.graph_path);
  write_output(plan, overwrite, context);
  return frozen;
}

bool is_saved_model_format(std::string_view name) {
  const std::string plain = replace_all(replace_all(lower(name), "_", ""), "-", "");
  if (plain != "savedmodel" && plain != "graph")
    fail("a model is frozen to graph or savedmodel, not to {}", quote(name));
  return plain == "savedmodel";
}

GraphLocation locate_graph(const std::string& model, const Context& context) {
  const SourceModel source = open_model(model, context);
  return {source.graph_path, source.separate_checkpoint(), tf::likely_outputs(source.file.graph())};
}

Value to_value(const FrozenGraph& graph) {
  const auto described = [](const std::vector<Port>& ports) {
    Value list = Value::list();
    for (const Port& port : ports) {
      list.push_back(Value::map({{"name", port.name},
                                 {"dtype", port.dtype ? Value(name_of(*port.dtype)) : Value()},
                                 {"shape", port.shape ? Value::list_of(*port.shape) : Value()},
                                 {"tensor", port.tensor}}));
    }
    return list;
  };
  return Value::map({{"name", graph.name},
                     {"path", graph.path},
                     {"inputs", described(graph.inputs)},
                     {"outputs", described(graph.outputs)},
                     {"variables", graph.variables},
                     {"init_op", graph.fills_tables ? Value(tf::kInitTables) : Value()},
                     {"difference", graph.difference}});
}

}  // namespace tensorkeep
