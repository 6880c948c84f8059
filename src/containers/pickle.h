#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "io/cursor.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// The class name of the object that stands for a persistent id. Its one argument is the id.
inline constexpr std::string_view kPersistentId = "pickle.persistent id";
Value persistent_id(Value id);

/// How many bytes of an object its reader will use where they lie, as it does an array's data. They cost nothing,
/// however often the object is named.
using BorrowedBytes = std::function<std::uint64_t(const Value& object)>;

/// Reads one binary pickle (protocols 1 to 5), and runs nothing: a call becomes an object that holds its arguments.
/// OrderedDicts and defaultdicts become maps, and cycles end in back references. Throws DamagedError.
Value read_pickle(Cursor& cursor, const BorrowedBytes& borrowed_bytes = {});

/// For a pickle of millions of small records: it takes them as they come, and they are then freed. What it is given
/// may hold cycles, and so must not be walked. A record that the pickle names a second time comes as it is there.
struct RecordTaker {
  /// Gets each object as soon as it has its state, and may give a plain value to stand in its place.
  std::function<std::optional<Value>(const Value& object)> object;
  /// Gets each entry of a mapping whose key is an object. One that it takes is left out.
  std::function<bool(const Value& key, const Value& value)> entry;
};
Value read_pickle(const SourcePtr& pickle, const RecordTaker& taker);

/// Writes protocol 2, which is all that `torch.load(weights_only=True)` takes. `pickled_tensor` gives what to write
/// for a tensor leaf. `same_tensor` says whether two leaves that were one object in their file still may be.
std::string write_pickle(const Value& root, const std::function<Value(const Value&)>& pickled_tensor,
                         const std::function<bool(const Value&, const Value&)>& same_tensor);

}  // namespace tensorkeep
