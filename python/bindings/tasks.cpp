#include "bindings.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/output.h"

namespace tensorkeep::python {
namespace {

using Strings = std::vector<std::string>;

std::optional<DType> dtype_option(const nb::dict& options, const char* name) {
  const auto spelled = option<std::string>(options, name);
  return spelled ? std::optional(parse_dtype(*spelled)) : std::nullopt;
}

Edits edits(const nb::dict& options) {
  using Renames = decltype(Selection::rename);
  return {.selection = {.keep = option<Strings>(options, "keep").value_or(Strings()),
                        .drop = option<Strings>(options, "drop").value_or(Strings()),
                        .model_only = option<bool>(options, "model_only").value_or(false),
                        .strip_wrappers = option<bool>(options, "strip_wrappers").value_or(false),
                        .rename = option<Renames>(options, "rename").value_or(Renames())},
          .dtype = dtype_option(options, "dtype"),
          .architecture = path_option(options, "architecture"),
          .cut_at = option<std::string>(options, "cut_at"),
          .trim_ctc = option<bool>(options, "trim_ctc").value_or(false),
          .moving_averages = option<bool>(options, "moving_averages").value_or(false)};
}

Strings to_strings(const std::vector<nb::bytes>& paths) {
  Strings strings;
  for (const nb::bytes& path : paths) strings.push_back(to_string(path));
  return strings;
}

nb::object written(const std::string& path, const Strings& notes, const std::vector<Ingredient>& inputs = {}) {
  const Value described = Value::list();
  for (const Ingredient& input : inputs)
    described.push_back(Value::tuple({input.path, input.step, input.score, input.weight}));
  return to_python(Value::tuple({path, Value::list_of(notes), described}));
}

nb::object run_average(const std::vector<nb::bytes>& given, const nb::bytes& output, const nb::dict& options) {
  const nb::object evaluate = options["evaluate"];
  const Evaluator evaluator = [&](const std::string& path) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<Metrics>(evaluate(to_str(path)));
  };
  Strings notes;
  const Average result = without_gil([&, paths = to_strings(given), to = to_string(output),
                                      how = average_options(options), saving = save_options(options)] {
    return evaluate.is_none() ? average(paths, to, how, saving, logging_context(notes))
                              : greedy_average(paths.at(0), to, evaluator, how, saving, logging_context(notes));
  });
  return written(result.output, notes, result.inputs);
}

}  // namespace

AverageOptions average_options(const nb::dict& options) {
  return {.best = option<std::size_t>(options, "best"),
          .last = option<std::size_t>(options, "last"),
          .criterion = criterion(options),
          .run = run_options(options),
          .weights = option<std::vector<double>>(options, "weights").value_or(std::vector<double>()),
          .ema = option<double>(options, "ema"),
          .edits = edits(options)};
}

std::string path_option(const nb::dict& options, const char* name) {
  return to_string(option<nb::bytes>(options, name).value_or(nb::bytes("")));
}

SaveOptions save_options(const nb::dict& options) {
  const auto shard_size = option<std::string>(options, "shard_size");
  return {.format = option<std::string>(options, "format").value_or(""),
          .force = option<bool>(options, "force").value_or(false),
          .in_place = option<bool>(options, "in_place").value_or(false),
          .shard_size = shard_size ? std::optional(parse_size(*shard_size)) : std::nullopt,
          .quantise = dtype_option(options, "quantize")};
}

void bind_tasks(nb::module_& module) {
  module.def("save", [](const Checkpoint& checkpoint, const nb::bytes& path, const nb::dict& options) {
    const Context context = options.contains("quiet") ? Context() : warning_context();
    without_gil([&, to = to_string(path), how = save_options(options)] { return save(checkpoint, to, how, context); });
  });
  module.def("publish", [](const nb::bytes& draft, const nb::bytes& path) {
    without_gil([from = to_string(draft), to = to_string(path)] {
      const Context context = warning_context();
      OutputPlan plan;
      plan.add(to, Layout(context.fs->open(from)));
      write_output(plan, {.allowed = true}, context);
    });
  });
  module.def("convert", [](const nb::bytes& input, const nb::bytes& output, const nb::dict& options) {
    Strings notes;
    const std::string path = without_gil(
        [&, from = to_string(input), to = to_string(output), how = edits(options), saving = save_options(options)] {
          return convert(from, to, how, saving, logging_context(notes));
        });
    return written(path, notes);
  });
  module.def("average", run_average);
  module.def("averaged", [](const std::vector<nb::bytes>& paths, const nb::dict& options) {
    Strings notes;
    return without_gil([&, from = to_strings(paths), how = average_options(options)] {
      return averaged(from, how, logging_context(notes)).checkpoint;
    });
  });
  module.def("restructure", [](const Checkpoint& checkpoint, const nb::dict& options) {
    return without_gil([&, how = edits(options)] { return restructure(checkpoint, how); });
  });
  module.def("info", [](const Checkpoint& checkpoint) {
    return to_python(without_gil([&] { return info(checkpoint, warning_context()); }));
  });
  module.def("list_tensors", [](const Checkpoint& checkpoint, bool hash, bool statistics) {
    return to_python(without_gil([&] { return list_tensors(checkpoint, hash, statistics, warning_context()); }));
  });
  module.def("show", [](const Checkpoint& checkpoint, const std::string& name, const nb::callable& leaf) {
    return to_python(without_gil([&] { return show(checkpoint, name, 0); })["value"], leaf);
  });
  module.def("verify", [](const nb::bytes& path) {
    return to_python(without_gil([from = to_string(path)] { return verify(from, warning_context()); }));
  });
  module.def("diff", [](const Checkpoint& first, const Checkpoint& second, double atol, double rtol) {
    return to_python(without_gil([&] { return diff(first, second, {atol, rtol}, warning_context()); }));
  });
}

}  // namespace tensorkeep::python
