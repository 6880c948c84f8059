#include "bindings.h"
#include "frontend/cli/command.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::python {
namespace {

using Strings = std::vector<std::string>;

nb::object run_freeze(const nb::bytes& model, const nb::bytes& output, const nb::dict& given) {
  const FreezeOptions options = freeze_options_from(from_python(given), [] { return python_runtime().load_model; });
  Remarks remarks;
  const Value described = Value::list();
  const auto frozen = without_gil(
      [&, from = to_string(model), to = to_string(output)] { return freeze(from, to, options, remarks.context()); });
  remarks.sum_up();
  for (const FrozenGraph& graph : frozen) described.push_back(to_value(graph));
  return to_python(described);
}

int run_command(const std::vector<nb::bytes>& given) {
  Strings arguments;
  std::vector<char*> argv;
  arguments.reserve(given.size());
  argv.reserve(given.size() + 1);
  for (const nb::bytes& argument : given) argv.push_back(arguments.emplace_back(to_string(argument)).data());
  argv.push_back(nullptr);
  const auto describe = [](const std::exception& error) -> std::string {
    const auto* raised = dynamic_cast<const nb::python_error*>(&error);
    if (!raised) return error.what();
    const nb::gil_scoped_acquire gil;
    // Lines that are not indented would be shown as one.
    return replace_all(replace_all(nb::str(raised->value()).c_str(), "\n  ", "\n"), "\n", "\n  ");
  };
  return without_gil(
      [&] { return cli::run_command_line(static_cast<int>(given.size()), argv.data(), {python_runtime(), describe}); });
}

}  // namespace

void bind_models(nb::module_& module) {
  module.def("freeze", run_freeze);
  module.def("run_command", run_command);
  module.def("forward", [](nb::object given, const nb::bytes& inputs, const nb::bytes& output,
                           const nb::dict& options) {
    const auto model = model_from(std::move(given));
    without_gil([&, from = to_string(inputs), to = to_string(output), how = save_options_from(from_python(options))] {
      forward(*model, from, to, how, warning_context());
    });
  });
  module.def("locate_graph", [](const nb::bytes& path) {
    const GraphLocation found = without_gil([from = to_string(path)] { return locate_graph(from, warning_context()); });
    return to_python(Value::tuple({found.graph, found.checkpoint, Value::list_of(found.likely_outputs)}));
  });
}

}  // namespace tensorkeep::python
