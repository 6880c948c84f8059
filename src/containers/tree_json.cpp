#include "containers/tree_json.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "containers/json.h"
#include "core/tree.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

std::string from_hex(std::string_view digits) {
  std::string bytes(digits.size() / 2, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    unsigned byte = 0;
    const char* pair = digits.data() + 2 * i;
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) damaged("{} is not hexadecimal", quote(digits));
    bytes[i] = static_cast<char>(byte);
  }
  return bytes;
}

Value tagged(const char* tag, Value content) { return Value::map({{tag, std::move(content)}}); }

std::vector<Value> each(const std::vector<Value>& items, Value (*convert)(const Value&)) {
  std::vector<Value> result;
  result.reserve(items.size());
  for (const Value& item : items) result.push_back(convert(item));
  return result;
}

Value encode(const Value& value);

Value encode_map(const Value& map) {
  const bool simple = std::ranges::all_of(map.entries(), [](const Value::Entry& entry) {
    return entry.first.is(Kind::kString) && !entry.first.str().starts_with('$') && is_utf8(entry.first.str());
  });
  Value result = simple ? Value::map() : Value::list();
  for (const auto& [key, child] : map.entries()) {
    if (simple) {
      result.add(key, encode(child));
    } else {
      result.push_back(Value::list({encode(key), encode(child)}));
    }
  }
  return simple ? result : tagged("$map", result);
}

Value encode(const Value& value) {
  switch (value.kind()) {
    case Kind::kFloat: return std::isfinite(value.number()) ? value : tagged("$float", text("{}", value.number()));
    case Kind::kString: return is_utf8(value.str()) ? value : tagged("$text", hex(value.str()));
    case Kind::kBytes: return tagged("$bytes", hex(value.str()));
    case Kind::kBigInt: return tagged("$int", hex(value.str()));
    case Kind::kList: return Value::list(each(value.items(), encode));
    case Kind::kTuple: return tagged("$tuple", Value::list(each(value.items(), encode)));
    case Kind::kMap: return encode_map(value);
    case Kind::kTensor: return tagged(value["numpy"].truthy() ? "$array" : "$tensor", value.str());
    default: return value;
  }
}

Value tensor_leaf(const std::string& name, bool numpy) {
  Value leaf = Value::tensor(name);
  if (numpy) leaf.node().instance = Value::Instance{.state = Value::map({{"numpy", true}})};
  return leaf;
}

Value decode_tagged(std::string_view tag, const Value& content) {
  if (tag == "$float") return parse_double(content.str());
  if (tag == "$text") return from_hex(content.str());
  if (tag == "$bytes") return Value::bytes(from_hex(content.str()));
  if (tag == "$int") return {Kind::kBigInt, from_hex(content.str())};
  if (tag == "$tuple") return Value::tuple(each(content.items(), decode_tree));
  if (tag == "$tensor" || tag == "$array") return tensor_leaf(content.str(), tag == "$array");
  if (tag != "$map") damaged("unknown kind of value {}", quote(tag));
  Value map = Value::map();
  for (const Value& pair : content.items()) map.add(decode_tree(pair.item(0)), decode_tree(pair.item(1)));
  return map;
}

/// The tensors at and below `value`, by their paths from there.
Value tensors_within(const Value& value) {
  Value found = Value::map();
  visit(value, [&](const Value& child, const std::string& path) {
    if (child.is(Kind::kTensor)) found.add(path, tensor_leaf(child.str(), child["numpy"].truthy()));
    return true;
  });
  return found;
}

}  // namespace

Value plain_tree(const Value& tree, std::vector<std::string>& left_out) {
  const Replacer simplify = [&](const Value& given, const std::string& path) -> std::optional<Value> {
    const Value& value = given.plain();
    if (value.is(Kind::kTensor) || value.is(Kind::kObject)) {
      Value found = tensors_within(value);
      if (value.is(Kind::kTensor) && found.entries().size() == 1) return found.entries()[0].second;
      left_out.push_back(path);
      return found.entries().empty() ? Value() : found;
    }
    if (value.is(Kind::kClass) || value.is(Kind::kBackReference)) {
      left_out.push_back(path);
      return Value();
    }
    if (!given.instance()) return std::nullopt;
    const Value bare = value.shallow_copy();
    if (bare.has_node()) bare.node().instance.reset();
    return transform(bare, simplify, path);
  };
  return transform(tree, simplify);
}

Value encode_tree(const Value& tree, std::vector<std::string>& left_out) { return encode(plain_tree(tree, left_out)); }

Value decode_tree(const Value& encoded) {
  if (encoded.is(Kind::kList)) return Value::list(each(encoded.items(), decode_tree));
  if (!encoded.is(Kind::kMap)) return encoded;
  const auto& entries = encoded.entries();
  if (entries.size() == 1 && entries[0].first.str().starts_with('$')) {
    return decode_tagged(entries[0].first.str(), entries[0].second);
  }
  Value map = Value::map();
  for (const auto& [key, child] : entries) map.add(key, decode_tree(child));
  return map;
}

}  // namespace tensorkeep
