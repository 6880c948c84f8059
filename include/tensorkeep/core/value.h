#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorkeep {

/// An inert value: what JSON, msgpack or a pickle holds. Classes are names, and objects are the arguments and state
/// that would have built them; nothing is ever called.
///
/// Copies of a container share it, as in Python. Accessors throw DamagedError when the kind is another.
class Value {
 public:
  enum class Kind : std::uint8_t {
    kNull,
    kBool,
    kInt,
    kFloat,
    kString,
    kBytes,
    kBigInt,         ///< str() is little-endian two's complement.
    kClass,          ///< str() is "module\nname".
    kBackReference,  ///< Closes a cycle: integer() is the identity of an enclosing container.
    kList,           ///< This kind and the later ones have a Node.
    kTuple,
    kMap,
    kObject,
    kTensor,  ///< A leaf that names a tensor of the checkpoint.
  };
  using Entry = std::pair<Value, Value>;
  struct Node;
  struct Instance;

  Value() = default;
  Value(bool flag) : kind_(Kind::kBool), bits_(flag) {}
  template <std::integral Integer>
  Value(Integer integer) : kind_(Kind::kInt), bits_(static_cast<std::int64_t>(integer)) {}
  Value(double number);
  Value(std::string string) : Value(Kind::kString, std::move(string)) {}
  Value(std::string_view string) : Value(std::string(string)) {}
  Value(const char* string) : Value(std::string(string)) {}
  template <class T>
  Value(const std::optional<T>& maybe) : Value(maybe ? Value(*maybe) : Value()) {}
  /// A string, bytes, big integer or class.
  Value(Kind kind, std::string content);
  Value(Kind kind, Node node);

  static Value bytes(std::string content) { return {Kind::kBytes, std::move(content)}; }
  static Value list(std::vector<Value> items = {});
  template <class Range>
  static Value list_of(const Range& items) {
    return list({std::begin(items), std::end(items)});
  }
  static Value tuple(std::vector<Value> items = {});
  static Value map(std::initializer_list<Entry> entries = {});
  static Value tensor(std::string name);
  static Value class_named(std::string_view module, std::string_view name);
  static Value object(Value type, std::vector<Value> arguments);
  static Value back_reference(std::uint32_t identity);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_null() const { return is(Kind::kNull); }
  bool is_number() const { return is(Kind::kInt) || is(Kind::kFloat); }
  bool is_sequence() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool has_node() const { return kind_ >= Kind::kList; }

  /// Whether another Value has the same container or text.
  bool is_shared() const { return content_.use_count() > 1; }

  /// Python's truth, for null, booleans and numbers; true for all else.
  bool truthy() const { return kind_ > Kind::kFloat || bits_ != 0; }
  std::int64_t integer() const;
  double number() const;
  /// The content of a string, bytes, big integer or class, or a tensor's name.
  const std::string& str() const;
  std::string str_or(std::string_view fallback) const { return is(Kind::kString) ? str() : std::string(fallback); }
  std::vector<std::int64_t> integers() const;
  /// "module.name" of a class, or of an object's class; else empty.
  std::string class_name() const;

  Node& node() const;
  /// Both are empty for null, so that an absent list or map reads as an empty one.
  const std::vector<Value>& items() const;
  const std::vector<Entry>& entries() const;
  /// Null unless this was built by calling a class.
  const Instance* instance() const;
  /// What an object stands for if its reader knew (a NumPy scalar's number); else this value.
  const Value& plain() const;

  const Value& item(std::size_t index) const;
  /// The value under a string key of a map or of an object's state, or null. Takes linear time.
  const Value& operator[](std::string_view key) const;
  /// Like [], but the key is required.
  const Value& at(std::string_view key) const;

  void push_back(Value item) const;
  /// Appends without looking for the key.
  void add(Value key, Value value) const;
  void set(std::string_view key, Value value) const;
  void erase(std::string_view key) const;
  /// A copy that shares its children, but can be changed on its own.
  Value shallow_copy() const;

  /// Deep. Floats compare by their bits.
  bool operator==(const Value& other) const;

 private:
  [[noreturn]] void wrong_kind(std::string_view wanted) const;

  Kind kind_ = Kind::kNull;
  std::int64_t bits_ = 0;
  std::shared_ptr<void> content_;
};

/// How an object, or a map of a class such as OrderedDict, was built. A tensor may have one too: its `state` is then a
/// map of what its format must remember to write it back.
struct Value::Instance {
  Value type;
  Value arguments;
  Value state;
  Value plain;
  bool allocated = false;  ///< By `type.__new__`, not by calling `type`.
};

struct Value::Node {
  std::vector<Value> items;
  std::vector<Entry> entries;
  std::optional<Instance> instance;
  std::string name;  ///< Of a tensor.
  /// Non-zero, and equal, for containers that were one and the same in the file.
  std::uint32_t identity = 0;
};

}  // namespace tensorkeep
