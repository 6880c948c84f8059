#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "io/cursor.h"
#include "io/layout.h"
#include "tensorkeep/core/value.h"

// Streams, where msgpack libraries want the whole document in memory: an extension's payload is left in its file.

namespace tensorkeep {

using ReadExtension = std::function<Value(int type, const SourcePtr& payload)>;

/// Reads one value. Throws DamagedError.
Value read_msgpack(Cursor& in, const ReadExtension& read_extension = {});

/// Steps over a byte string, and returns it unread.
SourcePtr read_msgpack_bytes(Cursor& in);

/// Writes plain values; tuples become lists. `write_tensor` is called to add each tensor leaf.
void write_msgpack(const Value& value, Layout& out, const std::function<void(const Value&)>& write_tensor = {});
std::string to_msgpack(const Value& value);

/// What goes before that many bytes of a byte string, or of an extension.
std::string msgpack_bytes_header(std::uint64_t size);
std::string msgpack_extension_header(int type, std::uint64_t size);

}  // namespace tensorkeep
