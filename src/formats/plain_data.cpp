#include "formats/plain_data.h"

#include "core/limits.h"
#include "core/tree.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kValuesPrefix = "tensorkeep_values/";
constexpr std::size_t kLargeStringBytes = 16 << 10;
constexpr std::size_t kLargeListItems = 1024;

/// Without a name. Nothing if the value stays in the tree.
std::optional<Tensor> as_data(const Value& value) {
  if (value.is(Value::Kind::kBytes) || value.is(Value::Kind::kString)) {
    if (value.str().size() < kLargeStringBytes) return std::nullopt;
    return Tensor{.dtype = DType::kUInt8,
                  .shape = {std::ssize(value.str())},
                  .source = borrowed_source(bytes_of(value.str()), std::make_shared<Value>(value))};
  }
  if (!value.is_sequence() || value.items().size() < kLargeListItems) return std::nullopt;
  const Value::Kind kind = value.item(0).kind();
  const auto is_alike = [&](const Value& item) { return item.is(kind); };
  if (!value.item(0).is_number() || !std::ranges::all_of(value.items(), is_alike)) return std::nullopt;
  std::string bytes;
  for (const Value& item : value.items()) {
    if (kind == Value::Kind::kInt) {
      append(bytes, item.integer());
    } else {
      append(bytes, item.number());
    }
  }
  return Tensor{.dtype = kind == Value::Kind::kInt ? DType::kInt64 : DType::kFloat64,
                .shape = {std::ssize(value.items())},
                .source = memory_source(std::move(bytes))};
}

std::string_view word_for(Value::Kind kind) {
  switch (kind) {
    case Value::Kind::kBytes: return "bytes";
    case Value::Kind::kString: return "text";
    case Value::Kind::kTuple: return "tuple";
    default: return "list";
  }
}

Value value_from(const Tensor& tensor) {
  const auto words = split(tensor.name, '/');
  const std::string_view word = words[words.size() - 2];
  std::string bytes = read_all(*tensor.source, limits::kDocumentBytes);
  if (word == "bytes") return Value::bytes(std::move(bytes));
  if (word == "text") return {std::move(bytes)};
  if (tensor.dtype != DType::kInt64 && tensor.dtype != DType::kFloat64) damaged("it is no list of numbers");
  std::vector<Value> items;
  items.reserve(tensor.count());
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(double)) {
    if (tensor.dtype == DType::kInt64) {
      items.emplace_back(load<std::int64_t>(&bytes[at]));
    } else {
      items.emplace_back(load<double>(&bytes[at]));
    }
  }
  return word == "tuple" ? Value::tuple(std::move(items)) : Value::list(std::move(items));
}

}  // namespace

bool is_large_value(std::string_view tensor_name) { return contains(tensor_name, kValuesPrefix); }

void store_large_values_as_data(Checkpoint& state) {
  for (const Tensor& tensor : state.tensors) {
    if (is_large_value(tensor.name))
      fail("tensor {} cannot be saved, as a run uses such names itself", quote(tensor.name));
  }
  std::size_t stored = 0;
  state.tree = transform(state.tree, [&](const Value& value, const std::string&) -> std::optional<Value> {
    std::optional<Tensor> data = as_data(value);
    if (!data) return std::nullopt;
    data->name = text("{}{}/{}", kValuesPrefix, word_for(value.kind()), stored++);
    data->role = Role::kOther;
    return Value::tensor(state.tensors.emplace_back(*std::move(data)).name);
  });
}

void read_large_values(Checkpoint& step) {
  if (std::ranges::none_of(step.tensors, is_large_value, &Tensor::name)) return;
  check_large_values(step);
  const auto tensors = step.by_name();
  step.tree = transform(step.tree, [&](const Value& value, const std::string& path) -> std::optional<Value> {
    if (!value.is(Value::Kind::kTensor) || !is_large_value(value.str())) return std::nullopt;
    const auto found = tensors.find(value.str());
    if (found == tensors.end()) damaged("the data of {} is missing", quote(path));
    return with_context("the value at " + quote(path), [&] { return value_from(*found->second); });
  });
  std::erase_if(step.tensors, [](const Tensor& tensor) { return is_large_value(tensor.name); });
}

void check_large_values(const Checkpoint& step) {
  const auto tensors = step.by_name();
  std::uint64_t bytes = 0;
  std::uint64_t numbers = 0;
  visit(step.tree, [&](const Value& value, const std::string&) {
    const bool is_data = value.is(Value::Kind::kTensor) && is_large_value(value.str());
    const auto found = is_data ? tensors.find(value.str()) : tensors.end();
    if (found == tensors.end()) return true;
    bytes += found->second->source->size();
    if (found->second->dtype != DType::kUInt8) numbers += found->second->count();
    if (bytes > limits::kDocumentBytes || numbers > limits::kValues) {
      fail("its plain values are over the limit of {} or {} numbers\n  hint: save them as arrays",
           human_size(limits::kDocumentBytes), limits::kValues);
    }
    return true;
  });
}

}  // namespace tensorkeep
