#include "formats/tf/graph_fields.h"
#include "formats/tf/protos.h"
#include "graph/handles.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

constexpr std::int64_t kLineNumber = -1;
constexpr std::int64_t kWholeLine = -2;

/// One side of the table, in the type that the table has.
Tensor column_of(const std::vector<std::string>& lines, const Node& initialiser, const char* index_key,
                 std::int64_t type) {
  const std::int64_t index = initialiser.integer(index_key, 0);
  const std::string delimiter = initialiser.attribute("delimiter").string(attr::kString) + "\t";
  const DType dtype = dtype_from(type).value_or(index == kLineNumber ? DType::kInt64 : DType::kString);
  std::vector<std::string> words;
  std::string numbers;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const auto fields = split(lines[i], delimiter[0]);
    if (index >= std::ssize(fields) || index < kWholeLine) fail("line {} has no column {}", i + 1, index);
    std::string word = index == kWholeLine ? lines[i] : std::string(fields[std::max<std::int64_t>(index, 0)]);
    if (index == kLineNumber) word = std::to_string(static_cast<std::int64_t>(i) + initialiser.integer("offset", 0));
    const auto whole = parse_int(trim(word));
    const auto real = parse_double(trim(word));
    if (dtype == DType::kString) {
      words.push_back(std::move(word));
    } else if (is_integer(dtype) && whole) {
      numbers.append(reinterpret_cast<const char*>(&*whole), size_of(dtype));
    } else if (real && (dtype == DType::kFloat32 || dtype == DType::kFloat64)) {
      dtype == DType::kFloat32 ? append(numbers, static_cast<float>(*real)) : append(numbers, *real);
    } else {
      fail("line {}: {} is not a valid {}", i + 1, quote(word), name_of(dtype));
    }
  }
  if (dtype == DType::kString) return make_string_tensor("", {std::ssize(lines)}, std::move(words));
  return {.dtype = dtype, .shape = {std::ssize(lines)}, .source = memory_source(std::move(numbers))};
}

}  // namespace

std::vector<Node> inline_vocabulary(const Node& initialiser, const Replaced& table, std::string_view content,
                                    bool in_function) {
  // As TensorFlow reads it: carriage returns do not count, and nor does a last, empty line.
  const std::string without_returns = replace_all(content, "\r", "");
  const auto views = split(without_returns, '\n');
  std::vector<std::string> lines(views.begin(), views.end() - views.back().empty());
  const std::int64_t wanted = initialiser.integer("vocab_size", -1);
  if (wanted > std::ssize(lines)) fail("it has {} lines, but the graph expects {}", lines.size(), wanted);
  if (wanted >= 0) lines.resize(wanted);

  const Tensor keys = column_of(lines, initialiser, "key_index", table.key_type);
  const Tensor values = column_of(lines, initialiser, "value_index", table.value_type);
  std::vector<Node> nodes{constant_node(initialiser.name + "/frozen_keys", keys),
                          constant_node(initialiser.name + "/frozen_values", values), initialiser};
  Node& import = nodes.back().become(initialiser.op.ends_with("V2") ? "LookupTableImportV2" : "InitializeTable", 1);
  import.inputs.insert(import.inputs.begin() + 1, {Ref{nodes[0].name, in_function ? "output" : ""},
                                                   Ref{nodes[1].name, in_function ? "output" : ""}});
  const bool old = import.is({"InitializeTable"});
  import.set_type(old ? "Tkey" : "Tin", nodes[0].type("dtype")).set_type(old ? "Tval" : "Tout", nodes[1].type("dtype"));
  return nodes;
}

}  // namespace tensorkeep::tf
