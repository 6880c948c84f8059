#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// Parses protobuf's text format into nested maps, in which a repeated field is a repeated key. Quoted text becomes
/// bytes; numbers and enumerators stay strings, as spelled. Throws DamagedError, with the line.
Value parse_protobuf_text(std::string_view content);

/// A string as the text format quotes it.
std::string protobuf_quoted(std::string_view raw);

/// One field of a schema. `type` is a message's name, or one of "int", "float", "double" and "string".
struct FieldSpec {
  std::string_view message;
  std::string_view name;
  std::uint32_t number;
  std::string_view type;
};

struct Schema {
  std::span<const FieldSpec> fields;
  std::function<std::optional<std::int64_t>(std::string_view)> enumerator;
};

/// The binary form of parsed text. Fields that the schema lacks are left out.
Message to_message(const Value& parsed, std::string_view type, const Schema& schema);

}  // namespace tensorkeep
