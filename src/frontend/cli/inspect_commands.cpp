#include <set>

#include "containers/json.h"
#include "frontend/cli/save_tables.h"
#include "frontend/cli/shared_options.h"
#include "frontend/cli/terminal.h"
#include "frontend/options.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/convert.h"
#include "tensorkeep/tasks/inspect.h"

namespace tensorkeep::cli {
namespace {

using Kind = Value::Kind;

constexpr std::size_t kRowsShown = 20;

std::string plain(const Value& value) {
  return value.is(Kind::kString) ? printable(value.str()) : to_json(value, {.python_floats = true});
}

std::string listed(const Value& values) {
  std::vector<std::string> words;
  for (const Value& value : values.items()) words.push_back(plain(value));
  for (const auto& [key, value] : values.entries()) words.push_back(plain(value) + " " + plain(key));
  return join(words, ", ");
}

std::string shape_of(const Value& tensor) {
  return tensor["shape"].is_null() ? "" : "[" + listed(tensor["shape"]) + "]";
}

/// Prints JSON if that was asked for, and else leaves it to `print_text`.
void present(const Arguments& arguments, const Value& report, const std::function<void(const Value&)>& print_text) {
  if (arguments.has("--json")) {
    print_json(report);
  } else {
    print_text(report);
  }
}

Checkpoint open_given(const Arguments& arguments, const Context& context) {
  return open_edited(arguments.string("PATH"), edits_from(arguments.settings()), context);
}

Exit run_ls(const Arguments& arguments, const Context& context) {
  const bool hash = arguments.has("--hash");
  const bool stats = arguments.has("--stats");
  present(arguments, list_tensors(open_given(arguments, context), hash, stats, context), [&](const Value& report) {
    std::vector<std::string> headings{"NAME", "DTYPE", "SHAPE", "ROLE"};
    if (stats) headings.insert(headings.end(), {">MIN", ">MAX", ">MEAN", ">STD", ">NAN", ">INF"});
    if (hash) headings.emplace_back("SHA256");
    Table table(headings);
    std::uint64_t bytes = 0;
    for (const Value& tensor : report["tensors"].items()) {
      std::vector<std::string> row{tensor["name"].str(), tensor["dtype"].str(), shape_of(tensor),
                                   tensor["role"].str() + (tensor["tied_to"].is_null() ? "" : ", tied")};
      for (const auto& figure : tensor["stats"].entries()) row.push_back(brief(figure.second));
      row.push_back(tensor["sha256"].str_or(""));
      table.add(std::move(row));
      if (tensor["tied_to"].is_null()) bytes += tensor["bytes"].integer();
    }
    table.print();
    print(text("{}: {} ({}), {}", report["description"].str(), count_of(report["tensors"].items().size(), "tensor"),
               listed(report["roles"]), human_size(bytes)));
    if (!report["opaque"].items().empty()) print("opaque objects, not run: " + listed(report["opaque"]));
  });
  return kFine;
}

void print_ends(const Value& holder, std::string_view indent) {
  for (const char* side : {"inputs", "outputs"}) {
    const auto& tensors = holder[side].items();
    for (std::size_t i = 0; i < std::min(tensors.size(), 2 * kRowsShown); ++i) {
      const Value& tensor = tensors[i];
      const std::string details = text("{}  {} {}  {}", tensor["name"].str(), tensor["dtype"].str_or(""),
                                       shape_of(tensor), tensor["tensor"].str_or(""));
      print(text("{:<15} {}", text("{}{}", indent, without_suffix(side, "s")), printable(trim(details))));
    }
    if (tensors.size() > 2 * kRowsShown) print(text("{}and {} more {}", indent, tensors.size() - 2 * kRowsShown, side));
  }
}

void print_model_facts(const Value& facts) {
  const auto line = [](std::string_view label, const std::string& content) {
    if (!content.empty())
      print(text("{:<15} {}", printable(label), content.size() > 400 ? content.substr(0, 400) + "..." : content));
  };
  line("path", plain(facts["path"]));
  line("format", facts["description"].str() +
                     (facts["keras_version"].is_null() ? "" : ", Keras " + plain(facts["keras_version"])));
  line("size", text("{} in {}", human_size(facts["bytes"].integer()), count_of(facts["files"].items().size(), "file")));
  line("tensors", text("{} ({})", facts["tensors"].integer(), listed(facts["roles"])));
  if (facts["inner_parts"].items().size() > 1) line("parts inside", listed(facts["inner_parts"]));
  line("dtypes", listed(facts["dtypes"]));
  line("parameters", grouped(facts["parameters"].integer()));
  for (const char* key : {"step", "producer", "nodes"}) line(key, facts[key].is_null() ? "" : plain(facts[key]));
  for (const char* group : {"values", "metadata", "settings"}) {
    if (!facts[group].entries().empty()) print(group);
    for (const auto& [key, value] : facts[group].entries()) line(text("  {}", plain(key)), plain(value));
  }
  line("opaque objects", listed(facts["opaque"]));
  line("custom objects", listed(facts["custom_objects"]));
  line("Lambda layers", facts["lambda_layers"].items().empty()
                            ? ""
                            : listed(facts["lambda_layers"]) + " (these hold code, which is not loaded)");
  print_ends(facts, "");
  for (const auto& [name, signature] : facts["signatures"].entries()) {
    line("signature", plain(name));
    print_ends(signature, "  ");
  }
  if (facts["layers"].items().empty()) return;
  print("");
  Table table({"LAYER", "CLASS", ">PARAMETERS", "INPUTS"});
  for (const Value& layer : facts["layers"].items())
    table.add(
        {layer["name"].str(), layer["class"].str(), grouped(layer["parameters"].integer()), listed(layer["inputs"])});
  table.print();
}

void print_info(const Value& facts) {
  if (facts["kind"].str() == "sweep") {
    print(text("{:<15} {}", "sweep", plain(facts["path"])));
    print(text("{:<15} {}", "runs", listed(facts["runs"])));
    return;
  }
  if (!facts["run"].is_null()) print_run_facts(facts["run"]);
  if (facts["format"].is_null()) {
    print(text("{:<15} {}", "path", plain(facts["path"])));
  } else {
    print_model_facts(facts);
  }
  if (facts["save"]["files"].items().size() > 1 || facts["kind"].str() == "save") print_save_tables(facts["save"]);
}

Exit run_info(const Arguments& arguments, const Context& context) {
  present(arguments, describe(arguments.string("PATH"), edits_from(arguments.settings()), context), print_info);
  return kFine;
}

/// A line for each run of the last dimension.
void print_values(const Value& tensor) {
  const Shape shape = tensor["shape"].integers();
  const auto& values = tensor["values"].items();
  print(text("{}  {} {}", plain(tensor["name"]), tensor["dtype"].str(), to_string(shape)));
  const std::size_t width = shape.size() < 2 ? 8 : std::max<std::size_t>(shape.back(), 1);
  const bool single = tensor["dtype"].str() != "float64";
  for_each_block(values.size(), width, [&](std::uint64_t at, std::size_t count) {
    std::vector<std::string> words;
    for (const Value& value : std::span(values).subspan(at, count)) {
      words.push_back(value.is(Kind::kFloat) && single ? text("{}", static_cast<float>(value.number()))
                                                       : to_json(value, {.python_floats = true}));
    }
    print(join(words, " "));
  });
  if (values.size() < element_count(shape))
    print(text("... and {} more; --all shows them", element_count(shape) - values.size()));
}

Exit run_show(const Arguments& arguments, const Context& context) {
  const std::size_t most = arguments.has("--all") || arguments.has("--json") ? SIZE_MAX : 256;
  present(arguments, show(open_given(arguments, context), arguments.string("NAME"), most), [](const Value& shown) {
    if (!shown["dtype"].is_null()) return print_values(shown);
    if (!shown["value"].has_node()) return print(plain(shown["value"]));
    print_json(shown["value"], {.indent = 2, .python_floats = true});
  });
  return kFine;
}

void print_verdicts(const Value& report) {
  const bool run = report["run"].truthy();
  Table table(run ? std::vector<std::string>{">STEP", ">TENSORS", ">SIZE", "STATUS", "NAME"}
                  : std::vector<std::string>{">TENSORS", ">SIZE", "STATUS", "PATH"});
  std::vector<std::string> remarks;
  std::set<std::string> unchecked;
  std::set<std::string> unjudged;
  std::size_t bad = 0;
  std::string newest = "none";
  for (const Value& one : report["checkpoints"].items()) {
    std::vector<std::string> row{plain(one["tensors"]), human_size(one["bytes"].integer()), one["status"].str(),
                                 run ? base_name(one["path"].str()) : one["path"].str()};
    if (run) row.insert(row.begin(), one["step"].is_null() ? "" : plain(one["step"]));
    table.add(std::move(row));
    for (const Value& warning : one["warnings"].items())
      remarks.push_back(text("note: {}: {}", printable(base_name(one["path"].str())), plain(warning)));
    for (const Value& gap : one["unchecked"].items()) unchecked.insert(plain(gap));
    for (const Value& name : one["unjudged_files"].items()) unjudged.insert(name.str());
    if (!one["ok"].truthy() && one["status"].str() != "not checked") ++bad;
    if (one["ok"].truthy() && !one["step"].is_null()) newest = plain(one["step"]);
  }
  table.print();
  const auto& problems = report["problems"].items();
  for (std::size_t i = 0; i < std::min(problems.size(), kRowsShown); ++i) print(plain(problems[i]));
  if (problems.size() > kRowsShown) print(text("and {} more; --json lists them", problems.size() - kRowsShown));
  std::ranges::for_each(remarks, print);
  std::ranges::for_each(unchecked, print);
  if (!unjudged.empty()) print("could not judge " + some_of({unjudged.begin(), unjudged.end()}, kRowsShown));
  if (run && bad > 0)
    print(text("{} of {} unsound; newest sound step: {}", bad,
               count_of(report["checkpoints"].items().size(), "checkpoint"), newest));
}

Exit run_verify(const Arguments& arguments, const Context& context) {
  const Value report = verify_part(arguments.string("PATH"), arguments.string("--part"), context);
  present(arguments, report, print_verdicts);
  if (report["ok"].truthy()) return kFine;
  std::size_t not_checked = 0;
  for (const Value& one : report["checkpoints"].items()) {
    if (one["status"].str() == "not checked") not_checked += one["problems"].items().size();
  }
  return not_checked == report["problems"].items().size() ? kTrouble : kNo;
}

void print_differences(const Value& report, std::size_t most) {
  for (const Value& note : report["notes"].items()) print(plain(note));
  const auto some = [&](const char* key, const std::function<void(const Value&)>& print_one) {
    const auto& items = report[key].items();
    for (std::size_t i = 0; i < std::min(items.size(), most); ++i) print_one(items[i]);
    return items.size() > most;
  };
  bool cut = some("only_in_first", [](const Value& name) { print("only in the first: " + plain(name)); });
  cut |= some("only_in_second", [](const Value& name) { print("only in the second: " + plain(name)); });
  cut |= some("incomparable", [](const Value& pair) {
    print(text("{}: {} {} against {} {}", plain(pair["name"]), pair["first"]["dtype"].str(), shape_of(pair["first"]),
               pair["second"]["dtype"].str(), shape_of(pair["second"])));
  });
  Table table({"CHANGED", ">RELATIVE", ">LARGEST", ">ELEMENTS"});
  cut |= some("changed", [&](const Value& pair) {
    table.add({pair["name"].str(), brief(pair["relative"]), brief(pair["max_abs"]),
               text("{} of {}", pair["differing"].integer(), pair["elements"].integer())});
  });
  if (!report["changed"].items().empty()) table.print();
  if (cut) print("...; --all shows the rest");
  const auto count = [&](const char* key) { return report[key].items().size(); };
  if (count("other_dtype") > 0)
    print(text("the dtype differs in {}; values were compared", count_of(count("other_dtype"), "tensor")));
  const std::string compared = count_of(report["compared"].integer(), "tensor");
  print(report["same"].truthy()
            ? "same: " + compared
            : text("different: {} of {} changed, {} incomparable, {} only in the first, {} only in the second",
                   count("changed"), compared, count("incomparable"), count("only_in_first"), count("only_in_second")));
}

Exit run_diff(const Arguments& arguments, const Context& context) {
  const auto [first, second] =
      open_to_compare(arguments.string("A"), arguments.string("B"), edits_from(arguments.settings()), context);
  const Value report =
      diff(first, second, {arguments.number("--atol").value_or(0), arguments.number("--rtol").value_or(0)}, context);
  present(arguments, report,
          [&](const Value&) { print_differences(report, arguments.has("--all") ? SIZE_MAX : kRowsShown); });
  return report["same"].truthy() ? kFine : kNo;
}

}  // namespace

std::vector<Command> inspect_commands() {
  const Option path = positional("PATH", "Any checkpoint, model folder or run");
  return {
      {"ls",
       "List a checkpoint's tensors",
       {"ls model.ckpt-9000", "ls last.pt --stats"},
       {path, flag("--hash", "Add each tensor's SHA-256"), flag("--stats", "Add minimum, maximum, mean and deviation"),
        part_option(), role_option(), json_flag()},
       run_ls},
      {"info",
       "Say what a path holds, and why: trainer, parts, files, format, layers",
       {"info runs/asr", "info model.keras"},
       {path, option("--architecture", "FILE", "Keras: the model.json that belongs to the weights"), part_option(),
        role_option(), json_flag()},
       run_info},
      {"show",
       "Print one tensor's values, or one stored value",
       {"show last.pt state_dict/head.bias", "show last.pt epoch"},
       {path, positional("NAME", "A tensor's name, or a path in the tree"), flag("--all", "Print every value"),
        part_option(), role_option(), json_flag()},
       run_show},
      {"verify",
       "Check structure, checksums and finiteness of every file of a save or run",
       {"verify runs/asr"},
       {path, part_option(), json_flag()},
       run_verify},
      {"diff",
       "Compare two checkpoints, in any formats",
       {"diff last.pt model.safetensors --model-only --atol 1e-3"},
       {positional("A", "A checkpoint"), positional("B", "Another"), option("--atol", "X", "Absolute tolerance"),
        option("--rtol", "X", "Tolerance relative to B"), flag("--model-only", "Compare the models alone"),
        flag("--dequantize", "Compare what quantised tensors stand for"), part_option(), role_option(),
        flag("--all", "List every difference"), json_flag()},
       run_diff},
  };
}

}  // namespace tensorkeep::cli
