#pragma once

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

/// Reads one binary pickle (protocols 1 to 5), and runs nothing: a call becomes an object that holds its arguments.
/// OrderedDicts and defaultdicts become maps, and cycles end in back references. Throws DamagedError.
Value read_pickle(Cursor& cursor);

/// Gets each object as soon as it has its state, and may give a plain value to take its place. The object may hold
/// cycles, so it must not be walked.
using Condense = std::function<std::optional<Value>(const Value& object)>;
/// For a pickle of millions of small records, each of which is freed once it has been condensed. One that the pickle
/// names a second time comes as it is there.
Value read_pickle(const SourcePtr& pickle, const Condense& condense);

/// Writes protocol 2, which is all that `torch.load(weights_only=True)` takes. `pickled_tensor` gives what to write
/// for a tensor leaf. `same_tensor` says whether two leaves that were one object in their file still may be.
std::string write_pickle(const Value& root, const std::function<Value(const Value&)>& pickled_tensor,
                         const std::function<bool(const Value&, const Value&)>& same_tensor);

}  // namespace tensorkeep
