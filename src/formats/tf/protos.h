#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/checkpoint.h"

// TensorFlow's types, shapes and tensors as protobuf messages.

namespace tensorkeep::tf {

/// Reference types map to what they refer to. Nothing for resources and unknown types.
std::optional<DType> dtype_from(std::int64_t code);
std::optional<std::int64_t> code_of(DType dtype);
/// "float32", "resource".
std::string type_name(std::int64_t code);
/// The code for a name such as "DT_FLOAT".
std::optional<std::int64_t> code_from_name(std::string_view name);

/// Unknown dimensions are -1.
Shape read_shape(const Message& shape);
Message shape_message(const Shape& shape);

/// A TensorProto whose dtype and shape are known from elsewhere, or else from itself.
Tensor read_tensor(const Message& proto, DType dtype, Shape shape);
Tensor read_tensor(const Message& proto);
Message tensor_message(const Tensor& tensor);

/// One stored part of a variable.
struct Slice {
  Shape start;
  Shape shape;
  std::string key;  ///< Of its entry in the table.

  Slice(std::string_view name, const Message& proto, const Shape& whole);
};

}  // namespace tensorkeep::tf
