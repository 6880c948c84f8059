#pragma once

#include <optional>
#include <string_view>

namespace tensorkeep {

/// What a file with this extension is, if that is a format which we never write: "a NeMo archive" for ".nemo".
std::optional<std::string_view> foreign_format_of(std::string_view extension);

}  // namespace tensorkeep
