#include "bindings.h"
#include "formats/keras/keras.h"
#include "io/output.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::python {
namespace {

nb::object written(const std::string& path, Remarks remarks, const std::vector<Ingredient>& inputs = {},
                   std::optional<std::int64_t> rank = {}, double error = 0) {
  remarks.sum_up();
  const Value described = Value::list();
  for (const Ingredient& input : inputs)
    described.push_back(Value::tuple({input.path, input.step, input.score, input.weight}));
  return to_python(
      Value::tuple({path, Value::list_of(remarks.notes), described, rank, error, remarks.account.to_value()}));
}

nb::object run_average(const std::vector<nb::bytes>& given, const nb::bytes& output, const nb::dict& options,
                       const nb::object& evaluate) {
  const Evaluator evaluator = [&](const std::string& path) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<Metrics>(evaluate(to_str(path)));
  };
  const Settings settings(from_python(options));
  Remarks remarks;
  const Average result = without_gil([&, paths = to_strings(given), to = to_string(output)] {
    const AverageOptions how = average_options_from(settings);
    const SaveOptions saving = save_options_from(settings);
    if (evaluate.is_none()) return average(paths, to, how, saving, remarks.context());
    return greedy_average_of_runs(paths, to, evaluator, how, saving, remarks.context());
  });
  return written(result.output, remarks, result.inputs, result.rank, result.error);
}

void run_follow(const nb::bytes& run, const nb::bytes& output, const nb::dict& options, double timeout,
                const nb::callable& on_written) {
  const Settings settings(from_python(options));
  Remarks remarks;
  const auto tell = [&](const Average& average) {
    const nb::gil_scoped_acquire gil;
    on_written(written(average.output, std::exchange(remarks, {}), average.inputs, average.rank, average.error));
  };
  without_gil([&, from = to_string(run), to = to_string(output)] {
    follow_average(from, to, average_options_from(settings), save_options_from(settings), timeout, tell,
                   remarks.context());
  });
}

}  // namespace

void bind_tasks(nb::module_& module) {
  module.def("save", [](const Checkpoint& checkpoint, const nb::bytes& path, const nb::dict& options) {
    const Context context = options.contains("quiet") ? Context() : warning_context();
    without_gil([&, to = to_string(path), how = save_options_from(from_python(options))] {
      return save(checkpoint, to, how, context);
    });
  });
  module.def("publish", [](const nb::bytes& draft, const nb::bytes& path) {
    without_gil([from = to_string(draft), to = to_string(path)] {
      const Context context = warning_context();
      OutputPlan plan;
      plan.add(to, Layout(context.fs->open(from)));
      write_output(plan, {.allowed = true}, context);
    });
  });
  module.def("remove_file", [](const nb::bytes& path) {
    without_gil([file = to_string(path)] { default_file_system()->remove(file); });
  });
  module.def("convert", [](const nb::bytes& input, const nb::bytes& output, const nb::dict& options) {
    Remarks remarks;
    const std::string path =
        without_gil([&, from = to_string(input), to = to_string(output), settings = Settings(from_python(options))] {
          return convert(from, to, edits_from(settings), save_options_from(settings), remarks.context());
        });
    return written(path, remarks);
  });
  module.def("average", run_average, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("follow_average", run_follow);
  module.def("averaged", [](const std::vector<nb::bytes>& paths, const nb::dict& options) {
    Remarks remarks;
    return without_gil([&, from = to_strings(paths), how = average_options_from(from_python(options))] {
      Average result = averaged(from, how, remarks.context());
      remarks.sum_up();
      return std::move(result.checkpoint);
    });
  });
  module.def("merge", [](const std::vector<nb::bytes>& paths, const nb::bytes& output, const nb::dict& options) {
    Remarks remarks;
    const Merge result =
        without_gil([&, from = to_strings(paths), to = to_string(output), settings = Settings(from_python(options))] {
          return merge(from.at(0), {from.begin() + 1, from.end()}, to, merge_options_from(settings),
                       save_options_from(settings), remarks.context());
        });
    return written(result.output, remarks, result.inputs);
  });
  module.def("merged", [](const std::vector<nb::bytes>& paths, const nb::dict& options) {
    Remarks remarks;
    return without_gil([&, from = to_strings(paths), how = merge_options_from(from_python(options))] {
      Merge result = merged(from.at(0), {from.begin() + 1, from.end()}, how, remarks.context());
      remarks.sum_up();
      return std::move(result.checkpoint);
    });
  });
  module.def("restructure", [](const Checkpoint& checkpoint, const nb::dict& options) {
    return without_gil([&, how = edits_from(from_python(options))] { return restructure(checkpoint, how); });
  });
  module.def("as_keras_model", &keras::as_model, Unlocked());
  module.def("info", [](const Checkpoint& checkpoint) {
    return to_python(without_gil([&] { return info(checkpoint, warning_context()); }));
  });
  module.def("list_tensors", [](const Checkpoint& checkpoint, bool hash, bool statistics) {
    return to_python(without_gil([&] { return list_tensors(checkpoint, hash, statistics, warning_context()); }));
  });
  module.def("show", [](const Checkpoint& checkpoint, const std::string& name, const nb::callable& leaf) {
    return to_python(without_gil([&] { return show(checkpoint, name, 0); })["value"], leaf);
  });
  module.def("describe", [](const nb::bytes& path, const nb::dict& options) {
    return to_python(without_gil([from = to_string(path), edits = edits_from(from_python(options))] {
      return describe(from, edits, warning_context());
    }));
  });
  module.def("verify", [](const nb::bytes& path, const std::string& part) {
    return to_python(without_gil([&, from = to_string(path)] { return verify_part(from, part, warning_context()); }));
  });
  module.def("open_to_compare", [](const nb::bytes& first, const nb::bytes& second, const nb::dict& options) {
    return without_gil([a = to_string(first), b = to_string(second), edits = edits_from(from_python(options))] {
      return open_to_compare(a, b, edits, warning_context());
    });
  });
  module.def("diff", [](const Checkpoint& first, const Checkpoint& second, double atol, double rtol) {
    return to_python(without_gil([&] { return diff(first, second, {atol, rtol}, warning_context()); }));
  });
}

}  // namespace tensorkeep::python
