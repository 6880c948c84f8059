#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/checkpoint.h"

// A TensorFlow graph in a form that can be edited. Large constants stay in their file.

namespace tensorkeep::tf {

inline constexpr std::int64_t kInt32 = 3, kString = 7, kInt64 = 9, kBool = 10, kResource = 20;

/// One of a node's inputs: "node", "node:1" or "^node"; in a function, "argument" or "node:output_name:1".
struct Ref {
  std::string node;
  std::string output_name;
  int index = 0;
  bool is_control = false;

  static Ref parse(std::string_view spelled);
  std::string to_string() const;
  /// "node:0", as a session takes it.
  std::string tensor() const;
};

struct Node {
  std::string name;
  std::string op;
  /// Control inputs come last.
  std::vector<Ref> inputs;
  std::map<std::string, Message> attributes;

  /// Empty if it is absent, so that it reads as its default.
  Message attribute(const std::string& key) const;
  std::int64_t type(const std::string& key) const;
  std::int64_t integer(const std::string& key, std::int64_t otherwise) const;
  Node& set_type(const std::string& key, std::int64_t code);
  /// Sets one item of a list of types.
  void set_type_at(const std::string& key, std::size_t index, std::int64_t code);

  /// Throws DamagedError if there is no such data input.
  const Ref& input(std::size_t index) const;
  std::size_t data_inputs() const;
  bool is(std::initializer_list<std::string_view> ops) const;
  bool is_variable() const { return is({"Variable", "VariableV2", "VarHandleOp"}); }
  /// The functions that its attributes name.
  std::vector<std::string> callees() const;
  void rename_callees(const std::function<std::string(const std::string& key, const std::string& name)>& rename);

  /// Turns it into another op, with no attributes, keeping its control inputs and its first `kept` data inputs.
  Node& become(std::string new_op, std::size_t kept);
  void become_constant(const Tensor& value);
  /// The value of a Const.
  Tensor constant() const;
  /// From its attributes alone: 0 if they do not tell.
  std::int64_t output_type(int index) const;
  std::optional<Shape> output_shape(int index) const;
};

Node constant_node(std::string name, const Tensor& value);
Tensor scalar_tensor(DType dtype, std::int64_t value);
Message shape_attribute(const std::optional<Shape>& shape);

/// The nodes of a graph or of a function.
struct Body {
  std::vector<Node> nodes;

  /// Views `nodes`, so none may be added or removed meanwhile.
  std::unordered_map<std::string_view, Node*> by_name();
  std::unordered_map<std::string_view, const Node*> by_name() const;
  /// `roots` and all that they depend on.
  std::set<std::string> needed_for(const std::vector<std::string>& roots) const;
  void keep_only(const std::set<std::string>& names);
};

struct Function : Body {
  /// The OpDef's fields but for the name and the arguments; and the FunctionDef's but for those below.
  Message signature;
  Message rest;
  std::vector<Message> arguments;
  std::vector<Message> results;
  std::map<std::string, Ref> returns;
};

struct Graph : Body {
  std::map<std::string, Function> functions;
  SourcePtr versions;

  /// Devices, colocation and debugging information are dropped.
  explicit Graph(const Message& graph_def);
  const Function& function(const std::string& name) const;
  /// With only the functions that are used.
  Message to_message() const;
};

}  // namespace tensorkeep::tf
