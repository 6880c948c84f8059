#include "tensorkeep/tasks/inspect.h"

#include <set>

#include "containers/json.h"
#include "core/numbers.h"
#include "core/tree.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/formats/tf/object_graph.h"
#include "tensorkeep/ops/compare.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

Value describe_tensor(const Tensor& tensor) {
  return Value::map({{"name", tensor.name},
                     {"dtype", name_of(tensor.dtype)},
                     {"shape", Value::list_of(tensor.shape)},
                     {"role", name_of(tensor.role)}});
}

Value describe_statistics(const Statistics& statistics) {
  const auto if_any = [&](double figure) { return statistics.finite ? Value(figure) : Value(); };
  return Value::map({{"min", if_any(statistics.min)},
                     {"max", if_any(statistics.max)},
                     {"mean", if_any(statistics.mean)},
                     {"std", if_any(statistics.deviation())},
                     {"nan", statistics.nan},
                     {"inf", statistics.positive_infinity + statistics.negative_infinity}});
}

Value count_roles(const Checkpoint& checkpoint) {
  Value counts = Value::map();
  for (const Role role : {Role::kModel, Role::kOptimizer, Role::kOther})
    counts.add(name_of(role), std::ranges::count(checkpoint.tensors, role, &Tensor::role));
  return counts;
}

/// The classes that a pickle names and that we do not know. None of them was run.
Value opaque_classes(const Value& tree) {
  std::set<std::string> names;
  visit(tree, [&](const Value& value, const std::string&) {
    if (&value.plain() != &value) return false;
    if (value.is(Kind::kObject) || value.is(Kind::kClass)) names.insert(value.class_name());
    return !value.is(Kind::kTensor);
  });
  names.erase("");
  return Value::list_of(names);
}

Value element(DType dtype, const std::byte* bytes) {
  if (kind_of(dtype) == DTypeKind::kComplex)
    return Value::list({element(component_of(dtype), bytes), element(component_of(dtype), bytes + size_of(dtype) / 2)});
  if (dtype == DType::kInt64) return load<std::int64_t>(bytes);
  if (dtype == DType::kUInt64 && load<std::int64_t>(bytes) < 0) return std::to_string(load<std::uint64_t>(bytes));
  if (dtype == DType::kUInt64) return load<std::uint64_t>(bytes);
  double number = 0;
  widen(dtype, bytes, 1, &number);
  if (dtype == DType::kBool) return number != 0;
  return is_integer(dtype) ? Value(static_cast<std::int64_t>(number)) : Value(number);
}

Value first_values(const Checkpoint& checkpoint, const Tensor& tensor, std::size_t most) {
  Value values = Value::list();
  const std::size_t count = std::min<std::uint64_t>(tensor.count(), most);
  if (tensor.strings) {
    for (const std::string& string : tensor.strings()) {
      if (values.items().size() < count)
        values.push_back(tensor.dtype == DType::kString && is_utf8(string) ? Value(string) : Value::bytes(string));
    }
    return values;
  }
  if (!can_widen(component_of(tensor.dtype)))
    fail("{}: tensor {} is quantised ({}), so its values cannot be shown", checkpoint.path, quote(tensor.name),
         name_of(tensor.dtype));
  const std::string bytes = read_range(*tensor.source, 0, count * size_of(tensor.dtype));
  tensor.source->verify();
  for (std::size_t i = 0; i < count; ++i)
    values.push_back(element(tensor.dtype, &bytes_of(bytes)[i * size_of(tensor.dtype)]));
  return values;
}

}  // namespace

Value list_tensors(const Checkpoint& checkpoint, bool hash, bool statistics, const Observer& observer) {
  const auto scans = hash || statistics ? scan(checkpoint, {.hash = hash, .moments = statistics}, observer)
                                        : std::vector<TensorScan>();
  const auto ties = checkpoint.ties();
  const Value tensors = Value::list();
  for (std::size_t i = 0; i < ties.size(); ++i) {
    const Value tensor = describe_tensor(checkpoint.tensors[i]);
    tensor.add("bytes", checkpoint.tensors[i].source->size());
    if (ties[i] != i) tensor.add("tied_to", checkpoint.tensors[ties[i]].name);
    if (hash) tensor.add("sha256", scans[i].sha256);
    if (statistics) tensor.add("stats", describe_statistics(scans[i].statistics));
    tensors.push_back(tensor);
  }
  return Value::map({{"format", checkpoint.format},
                     {"description", checkpoint.description},
                     {"path", checkpoint.path},
                     {"tensors", tensors},
                     {"roles", count_roles(checkpoint)},
                     {"opaque", opaque_classes(checkpoint.tree)}});
}

Value info(const Checkpoint& checkpoint, const Context& context) {
  std::uint64_t size = 0;
  const std::set<std::string> files(checkpoint.files.begin(), checkpoint.files.end());
  for (const std::string& file : files) size += context.fs->stat(file).value_or(FileInfo()).size;
  std::uint64_t parameters = 0;
  std::map<std::string_view, std::size_t> by_dtype;
  const auto ties = checkpoint.ties();
  for (std::size_t i = 0; i < ties.size(); ++i) {
    const Tensor& tensor = checkpoint.tensors[i];
    if (ties[i] == i && tensor.role == Role::kModel && !is_text(tensor.dtype)) parameters += tensor.count();
    ++by_dtype[name_of(tensor.dtype)];
  }
  const auto as_map = [](const auto& pairs) {
    Value map = Value::map();
    for (const auto& [key, value] : pairs) map.add(key, value);
    return map;
  };
  const Value values = Value::map();
  const Value top = checkpoint.tree.is(Kind::kMap) ? checkpoint.tree : Value::map();
  for (const auto& [key, value] : top.entries()) {
    if (value.plain().kind() <= Kind::kString && !value.is_null()) values.add(key, value.plain());
  }
  Value facts = Value::map({{"path", checkpoint.path},
                            {"format", checkpoint.format},
                            {"description", checkpoint.description},
                            {"files", Value::list_of(files)},
                            {"bytes", size},
                            {"tensors", checkpoint.tensors.size()},
                            {"roles", count_roles(checkpoint)},
                            {"parameters", parameters},
                            {"dtypes", as_map(by_dtype)},
                            {"step", checkpoint.step},
                            {"metadata", as_map(checkpoint.metadata)},
                            {"values", values},
                            {"opaque", opaque_classes(checkpoint.tree)}});
  const Value own =
      checkpoint.origin ? with_context(checkpoint.path, [&] { return checkpoint.origin->describe(); }) : Value();
  for (const auto& [key, value] : own.entries()) facts.add(key, value);
  return facts;
}

Value show(const Checkpoint& checkpoint, const std::string& name, std::size_t most) {
  if (!checkpoint.find(name)) {
    std::optional<Value> found;
    visit(checkpoint.tree, [&](const Value& value, const std::string& path) {
      if (!found && path == name) found = value;
      return !found && name.starts_with(path);
    });
    if (const auto kept = checkpoint.metadata.find(name); !found && kept != checkpoint.metadata.end())
      found = kept->second;
    if (found) return Value::map({{"name", name}, {"value", *found}});
  }
  checkpoint.require_no_doubt();
  const Tensor& tensor = checkpoint.at(name);
  Value result = describe_tensor(tensor);
  result.add("values", first_values(checkpoint, tensor, most));
  return result;
}

Value diff(const Checkpoint& first, const Checkpoint& second, Tolerance tolerance, const Observer& observer) {
  Comparison comparison = compare(first, second, tolerance, observer);
  if (std::erase(comparison.only_in_first, tf::kObjectGraphKey) +
          std::erase(comparison.only_in_second, tf::kObjectGraphKey) >
      0) {
    comparison.explanations.emplace_back("only one has TensorFlow's object graph, which holds no values");
  }
  const Value changed = Value::list();
  const Value incomparable = Value::list();
  const Value other_dtype = Value::list();
  for (const TensorPair& pair : comparison.pairs) {
    if (!pair.comparable) {
      incomparable.push_back(Value::map({{"name", pair.first.name},
                                         {"first", describe_tensor(pair.first)},
                                         {"second", describe_tensor(pair.second)}}));
      continue;
    }
    if (pair.first.dtype != pair.second.dtype) other_dtype.push_back(pair.first.name);
    if (!pair.differs()) continue;
    changed.push_back(Value::map({{"name", pair.first.name},
                                  {"relative", pair.distance.relative()},
                                  {"max_abs", pair.distance.largest},
                                  {"differing", pair.distance.differing},
                                  {"elements", pair.first.count()}}));
  }
  return Value::map({{"same", comparison.same()},
                     {"compared", comparison.pairs.size() - incomparable.items().size()},
                     {"changed", changed},
                     {"incomparable", incomparable},
                     {"only_in_first", Value::list_of(comparison.only_in_first)},
                     {"only_in_second", Value::list_of(comparison.only_in_second)},
                     {"other_dtype", other_dtype},
                     {"notes", Value::list_of(comparison.explanations)}});
}

}  // namespace tensorkeep
