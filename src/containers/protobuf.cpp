#include "tensorkeep/containers/protobuf.h"

#include <utility>

#include "core/limits.h"
#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Fields up to this size are read at once, and copied when written; larger ones are left where they are.
constexpr std::uint64_t kSmall = 4096;

/// Of a field of bytes it reads only their number, which it gives as the scalar.
Message::Field read_start_of_field(Cursor& in) {
  using Wire = Message::Wire;
  const std::uint64_t tag = in.varint();
  Message::Field field{.number = static_cast<std::uint32_t>(tag >> 3), .wire = static_cast<Wire>(tag & 7)};
  if (field.wire == Wire::kVarint || field.wire == Wire::kBytes) {
    field.scalar = in.varint();
  } else if (field.wire == Wire::kFixed64) {
    field.scalar = in.number<std::uint64_t>();
  } else if (field.wire == Wire::kFixed32) {
    field.scalar = in.number<std::uint32_t>();
  } else {
    field.number = 0;
  }
  if (field.number == 0) damaged("malformed protobuf before byte {} of a message", in.position());
  return field;
}

/// `count` fields come before `rest`.
void check_field_count(Cursor rest, std::uint64_t count) {
  while (!rest.at_end()) {
    if (++count > limits::kFields) fail("a message has more than the limit of {} fields", limits::kFields);
    if (const Message::Field field = read_start_of_field(rest); field.wire == Message::Wire::kBytes)
      rest.skip(field.scalar);
  }
}

}  // namespace

Message::Message(SourcePtr bytes) {
  if (!bytes) return;
  const bool resident = bytes->resident() != nullptr;
  for (Cursor in(std::move(bytes), 0, kSmall); !in.at_end();) {
    if (fields_.size() == limits::kValuesBeforeCounting) check_field_count(in, fields_.size());
    Field field = read_start_of_field(in);
    if (field.wire == Wire::kBytes) {
      const std::uint64_t size = std::exchange(field.scalar, 0);
      field.bytes = resident || size > kSmall ? in.take_lazily(size) : memory_source(std::string(in.take(size)));
    }
    fields_.push_back(std::move(field));
  }
}

bool Message::has(std::uint32_t number) const { return std::ranges::count(fields_, number, &Field::number) > 0; }

std::int64_t Message::integer(std::uint32_t number) const {
  const auto found = std::ranges::find(fields_.rbegin(), fields_.rend(), number, &Field::number);
  return found == fields_.rend() ? 0 : static_cast<std::int64_t>(found->scalar);
}

SourcePtr Message::bytes(std::uint32_t number) const {
  const auto found = std::ranges::find(fields_.rbegin(), fields_.rend(), number, &Field::number);
  return found == fields_.rend() ? nullptr : found->bytes;
}

std::string Message::string(std::uint32_t number) const {
  const SourcePtr content = bytes(number);
  return content ? read_all(*content, limits::kDocumentBytes) : "";
}

std::vector<SourcePtr> Message::all_bytes(std::uint32_t number) const {
  std::vector<SourcePtr> all;
  for (const Field& field : fields_) {
    if (field.number == number && field.bytes) all.push_back(field.bytes);
  }
  return all;
}

std::vector<std::string> Message::strings(std::uint32_t number) const {
  std::vector<std::string> all;
  for (const SourcePtr& content : all_bytes(number)) all.push_back(read_all(*content, limits::kDocumentBytes));
  return all;
}

std::vector<Message> Message::messages(std::uint32_t number) const {
  std::vector<Message> all;
  for (const SourcePtr& content : all_bytes(number)) all.emplace_back(content);
  return all;
}

std::vector<std::int64_t> Message::integers(std::uint32_t number) const {
  std::vector<std::int64_t> all;
  for (const Field& field : fields_) {
    if (field.number != number) continue;
    if (!field.bytes) {
      all.push_back(static_cast<std::int64_t>(field.scalar));
      continue;
    }
    for (Cursor packed(field.bytes); !packed.at_end();) all.push_back(static_cast<std::int64_t>(packed.varint()));
  }
  return all;
}

SourcePtr Message::fixed_array(std::uint32_t number) const {
  std::vector<SourcePtr> parts;
  std::string loose;
  for (const Field& field : fields_) {
    if (field.number != number) continue;
    if (field.bytes) {
      if (!loose.empty()) parts.push_back(memory_source(std::exchange(loose, {})));
      parts.push_back(field.bytes);
    } else {
      loose.append(reinterpret_cast<const char*>(&field.scalar), field.wire == Wire::kFixed32 ? 4 : 8);
    }
  }
  if (!loose.empty()) parts.push_back(memory_source(std::move(loose)));
  return concatenate(std::move(parts));
}

std::optional<Message> Message::find_in_map(std::uint32_t number, std::string_view key) const {
  for (const SourcePtr& content : all_bytes(number)) {
    if (const Message entry(content); entry.string(1) == key) return entry.message(2);
  }
  return std::nullopt;
}

Message& Message::add(Field field) {
  fields_.push_back(std::move(field));
  return *this;
}

Message& Message::add_integer(std::uint32_t number, std::int64_t value) {
  return add({.number = number, .scalar = static_cast<std::uint64_t>(value)});
}

Message& Message::add_bytes(std::uint32_t number, SourcePtr bytes) {
  return add({.number = number, .wire = Wire::kBytes, .bytes = std::move(bytes)});
}

Message& Message::remove(std::uint32_t number) {
  std::erase_if(fields_, [&](const Field& field) { return field.number == number; });
  return *this;
}

Message& Message::edit_each(std::uint32_t number, const std::function<bool(Message&)>& edit) {
  for (Field& field : fields_) {
    if (field.number != number || !field.bytes) continue;
    if (Message child(field.bytes); edit(child)) {
      field.bytes = child.serialised();
    } else {
      field.number = 0;
    }
  }
  return remove(0);
}

SourcePtr Message::serialised() const {
  std::vector<SourcePtr> parts;
  std::string pending;
  for (const Field& field : fields_) {
    append_varint(pending, std::uint64_t{field.number} << 3 | static_cast<std::uint8_t>(field.wire));
    if (field.wire == Wire::kVarint) append_varint(pending, field.scalar);
    if (field.wire == Wire::kFixed64) append(pending, field.scalar);
    if (field.wire == Wire::kFixed32) append(pending, static_cast<std::uint32_t>(field.scalar));
    if (field.wire != Wire::kBytes) continue;
    append_varint(pending, field.bytes->size());
    if (field.bytes->size() <= kSmall && field.bytes->resident()) {
      pending += chars_of({field.bytes->resident(), field.bytes->size()});
    } else {
      parts.push_back(memory_source(std::exchange(pending, {})));
      parts.push_back(field.bytes);
    }
  }
  parts.push_back(memory_source(std::move(pending)));
  return concatenate(std::move(parts));
}

bool looks_like_protobuf(std::string_view head, std::uint64_t file_size, std::uint32_t last_field) {
  constexpr std::uint64_t kLongestFieldStart = 20;
  const std::uint64_t margin = head.size() < file_size ? kLongestFieldStart : 0;
  try {
    for (Cursor in(borrowed_source(bytes_of(head))); in.remaining() > margin;) {
      const std::uint64_t tag = in.varint();
      const auto wire = static_cast<Message::Wire>(tag & 7);
      if (tag < 8 || tag >> 3 > last_field || (wire != Message::Wire::kVarint && wire != Message::Wire::kBytes))
        return false;
      const std::uint64_t value = in.varint();
      if (wire == Message::Wire::kBytes) in.skip(std::min(value, in.remaining()));
    }
  } catch (const DamagedError&) {
    return false;
  }
  return !head.empty();
}

}  // namespace tensorkeep
