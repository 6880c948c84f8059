#pragma once

#include <functional>
#include <map>
#include <string>

#include "graph/graph.h"

namespace tensorkeep::tf {

/// What a tensor has become, or what is known of it.
struct Replaced {
  /// Non-zero if it was a variable's handle, and is now its value: the value's type.
  std::int64_t type = 0;
  /// If it holds the path of an asset: that file's name.
  std::string asset;
  /// If it is a table's handle, which stays as it is: the types of its keys and values.
  std::int64_t key_type = 0;
  std::int64_t value_type = 0;

  auto operator<=>(const Replaced&) const = default;
};

/// Follows replaced nodes through the graph and all its functions. Ops that took a handle take the value; ops that read
/// an asset get its content. Throws Error, naming the node, for one that writes to a variable or cannot be rewritten.
void rewrite_consumers(Graph& graph, const std::map<std::string, Replaced>& replaced,
                       const std::function<std::string(const std::string&)>& read_asset);

/// The nodes that fill a table as an InitializeTableFromTextFile node would. The last takes that node's place.
std::vector<Node> inline_vocabulary(const Node& initialiser, const Replaced& table, std::string_view content,
                                    bool in_function);

}  // namespace tensorkeep::tf
