#include "tensorkeep/core/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

const Value kNothing;
const Value::Node kNoChildren;

bool has_key(const Value::Entry& entry, std::string_view key) {
  return entry.first.is(Value::Kind::kString) && entry.first.str() == key;
}

}  // namespace

Value::Value(double number) : kind_(Kind::kFloat), bits_(std::bit_cast<std::int64_t>(number)) {}

Value::Value(Kind kind, std::string content)
    : kind_(kind), content_(std::make_shared<std::string>(std::move(content))) {}

Value::Value(Kind kind, Node node) : kind_(kind), content_(std::make_shared<Node>(std::move(node))) {}

Value Value::list(std::vector<Value> items) { return {Kind::kList, Node{.items = std::move(items)}}; }

Value Value::tuple(std::vector<Value> items) { return {Kind::kTuple, Node{.items = std::move(items)}}; }

Value Value::map(std::initializer_list<Entry> entries) { return {Kind::kMap, Node{.entries = entries}}; }

Value Value::tensor(std::string name) { return {Kind::kTensor, Node{.name = std::move(name)}}; }

Value Value::class_named(std::string_view module, std::string_view name) {
  return {Kind::kClass, text("{}\n{}", module, name)};
}

Value Value::object(Value type, std::vector<Value> arguments) {
  return {Kind::kObject, Node{.instance = Instance{.type = std::move(type), .arguments = tuple(std::move(arguments))}}};
}

Value Value::back_reference(std::uint32_t identity) {
  Value reference(identity);
  reference.kind_ = Kind::kBackReference;
  return reference;
}

void Value::wrong_kind(std::string_view wanted) const {
  constexpr std::array kNames = {"nothing", "a boolean",      "an integer", "a float", "a string",
                                 "bytes",   "a huge integer", "a class",    "a cycle", "a list",
                                 "a tuple", "a mapping",      "an object",  "a tensor"};
  damaged("expected {}, but found {}", wanted, kNames[static_cast<std::size_t>(kind_)]);
}

std::int64_t Value::integer() const {
  if (!is(Kind::kInt) && !is(Kind::kBool) && !is(Kind::kBackReference)) wrong_kind("an integer");
  return bits_;
}

double Value::number() const {
  if (!is_number()) wrong_kind("a number");
  return is(Kind::kFloat) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const std::string& Value::str() const {
  if (is(Kind::kTensor)) return node().name;
  if (kind_ < Kind::kString || kind_ > Kind::kClass) wrong_kind("a string");
  return *static_cast<const std::string*>(content_.get());
}

std::vector<std::int64_t> Value::integers() const {
  if (!is_sequence()) wrong_kind("a list of integers");
  std::vector<std::int64_t> result;
  for (const Value& item : items()) result.push_back(item.integer());
  return result;
}

std::string Value::class_name() const {
  const Value& type = instance() ? instance()->type : *this;
  return type.is(Kind::kClass) ? replace_all(type.str(), "\n", ".") : "";
}

Value::Node& Value::node() const {
  if (!has_node()) wrong_kind("a list or mapping");
  return *static_cast<Node*>(content_.get());
}

const std::vector<Value>& Value::items() const { return (is_null() ? kNoChildren : node()).items; }

const std::vector<Value::Entry>& Value::entries() const { return (is_null() ? kNoChildren : node()).entries; }

const Value::Instance* Value::instance() const { return has_node() && node().instance ? &*node().instance : nullptr; }

const Value& Value::plain() const { return instance() && !instance()->plain.is_null() ? instance()->plain : *this; }

const Value& Value::item(std::size_t index) const {
  if (index >= items().size()) damaged("expected at least {} items, but found {}", index + 1, items().size());
  return items()[index];
}

const Value& Value::operator[](std::string_view key) const {
  if (!has_node()) return kNothing;
  for (const Entry& entry : entries()) {
    if (has_key(entry, key)) return entry.second;
  }
  return instance() ? instance()->state[key] : kNothing;
}

const Value& Value::at(std::string_view key) const {
  const Value& found = (*this)[key];
  if (found.is_null()) damaged("{} is missing", quote(key));
  return found;
}

void Value::push_back(Value item) const { node().items.push_back(std::move(item)); }

void Value::add(Value key, Value value) const { node().entries.emplace_back(std::move(key), std::move(value)); }

void Value::set(std::string_view key, Value value) const {
  for (Entry& entry : node().entries) {
    if (!has_key(entry, key)) continue;
    entry.second = std::move(value);
    return;
  }
  add(key, std::move(value));
}

void Value::erase(std::string_view key) const {
  std::erase_if(node().entries, [&](const Entry& entry) { return has_key(entry, key); });
}

Value Value::shallow_copy() const { return has_node() ? Value(kind_, node()) : *this; }

bool Value::operator==(const Value& other) const {
  if (kind_ != other.kind_ || bits_ != other.bits_) return false;
  if (content_ == other.content_) return true;
  if (!has_node()) return str() == other.str();
  const Instance* mine = instance();
  const Instance* theirs = other.instance();
  const bool built_alike = mine && theirs ? mine->type == theirs->type && mine->arguments == theirs->arguments &&
                                                mine->state == theirs->state
                                          : mine == theirs;
  return built_alike && node().name == other.node().name && items() == other.items() && entries() == other.entries();
}

}  // namespace tensorkeep
