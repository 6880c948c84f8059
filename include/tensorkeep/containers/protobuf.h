#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// One level of a protobuf message, with no schema. Unknown fields survive an edit, and large ones stay unread in their
/// file, from parsing through to writing. Throws DamagedError.
class Message {
 public:
  enum class Wire : std::uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

  struct Field {
    std::uint32_t number = 0;
    Wire wire = Wire::kVarint;
    std::uint64_t scalar = 0;
    SourcePtr bytes;  ///< Only for kBytes.
  };

  Message() = default;
  /// Null reads as an empty message.
  explicit Message(SourcePtr bytes);
  explicit Message(std::string bytes) : Message(memory_source(std::move(bytes))) {}

  const std::vector<Field>& fields() const { return fields_; }
  bool has(std::uint32_t number) const;

  // Of a repeated field these give the last; of an absent one, zero or empty.
  std::int64_t integer(std::uint32_t number) const;
  SourcePtr bytes(std::uint32_t number) const;
  std::string string(std::uint32_t number) const;
  Message message(std::uint32_t number) const { return Message(bytes(number)); }

  std::vector<SourcePtr> all_bytes(std::uint32_t number) const;
  std::vector<std::string> strings(std::uint32_t number) const;
  std::vector<Message> messages(std::uint32_t number) const;
  /// Packed or not.
  std::vector<std::int64_t> integers(std::uint32_t number) const;
  /// The little-endian bytes of a repeated fixed-width field, packed or not.
  SourcePtr fixed_array(std::uint32_t number) const;
  /// The value under a key of a map field.
  std::optional<Message> find_in_map(std::uint32_t number, std::string_view key) const;

  Message& add(Field field);
  Message& add_integer(std::uint32_t number, std::int64_t value);
  Message& add_bytes(std::uint32_t number, SourcePtr bytes);
  Message& add_string(std::uint32_t number, std::string content) {
    return add_bytes(number, memory_source(std::move(content)));
  }
  Message& add_message(std::uint32_t number, const Message& message) { return add_bytes(number, message.serialised()); }
  Message& remove(std::uint32_t number);
  /// Replaces each `number` message with what `edit` makes of it, or drops it if `edit` returns false.
  Message& edit_each(std::uint32_t number, const std::function<bool(Message&)>& edit);

  SourcePtr serialised() const;
  std::string to_string() const { return read_all(*serialised()); }

 private:
  std::vector<Field> fields_;
};

/// Whether `head`, the start of a file of `file_size` bytes, could start a message with no field above `last_field`.
bool looks_like_protobuf(std::string_view head, std::uint64_t file_size, std::uint32_t last_field);

}  // namespace tensorkeep
