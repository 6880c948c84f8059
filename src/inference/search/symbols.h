#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tensorkeep {

inline constexpr const char* kUnusedId = "<unused>";

/// The names by id, if the lines are of the form `name id`, in any order. Comments and a title are passed over, and
/// an id that no line has gets the name kUnusedId. Throws Error if two lines have the same id.
std::optional<std::vector<std::string>> read_symbols(const std::vector<std::string>& lines);

}  // namespace tensorkeep
