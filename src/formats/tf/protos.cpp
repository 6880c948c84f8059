#include "formats/tf/protos.h"

#include <array>

#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

using D = DType;

constexpr DTypeCode<std::int64_t> kTypes[] = {
    {1, D::kFloat32},         {2, D::kFloat64},         {3, D::kInt32},
    {4, D::kUInt8},           {5, D::kInt16},           {6, D::kInt8},
    {7, D::kString},          {8, D::kComplex64},       {9, D::kInt64},
    {10, D::kBool},           {11, D::kQInt8},          {12, D::kQUInt8},
    {13, D::kQInt32},         {14, D::kBFloat16},       {15, D::kQInt16},
    {16, D::kQUInt16},        {17, D::kUInt16},         {18, D::kComplex128},
    {19, D::kFloat16},        {21, D::kVariant},        {22, D::kUInt32},
    {23, D::kUInt64},         {24, D::kFloat8E5M2},     {25, D::kFloat8E4M3FN},
    {26, D::kFloat8E4M3FNUZ}, {28, D::kFloat8E5M2FNUZ},
};

// By code.
constexpr std::array kTypeNames = {"INVALID",
                                   "FLOAT",
                                   "DOUBLE",
                                   "INT32",
                                   "UINT8",
                                   "INT16",
                                   "INT8",
                                   "STRING",
                                   "COMPLEX64",
                                   "INT64",
                                   "BOOL",
                                   "QINT8",
                                   "QUINT8",
                                   "QINT32",
                                   "BFLOAT16",
                                   "QINT16",
                                   "QUINT16",
                                   "UINT16",
                                   "COMPLEX128",
                                   "HALF",
                                   "RESOURCE",
                                   "VARIANT",
                                   "UINT32",
                                   "UINT64",
                                   "FLOAT8_E5M2",
                                   "FLOAT8_E4M3FN",
                                   "FLOAT8_E4M3FNUZ",
                                   "FLOAT8_E4M3B11FNUZ",
                                   "FLOAT8_E5M2FNUZ",
                                   "INT4",
                                   "UINT4"};
constexpr std::int64_t kReference = 100;

namespace field {
constexpr int kDtype = 1, kShape = 2, kContent = 4, kFloats = 5, kDoubles = 6, kInts = 7, kStrings = 8, kComplex64s = 9;
constexpr int kInt64s = 10, kBools = 11, kComplex128s = 12, kHalves = 13, kUInt32s = 16, kUInt64s = 17, kFloat8s = 18;
}  // namespace field

/// A list that is shorter than the shape repeats its last value; an empty one means zeros.
SourcePtr padded(const SourcePtr& listed, std::size_t element_size, std::uint64_t size) {
  if (listed->size() >= size || listed->size() % element_size != 0) return listed;
  std::string last =
      listed->size() ? read_range(*listed, listed->size() - element_size, element_size) : std::string(1, '\0');
  return concatenate({listed, repeated_source(std::move(last), size - listed->size())});
}

SourcePtr from_varints(const Message& proto, std::size_t width) {
  using namespace field;
  std::string bytes;
  for (const int list : {kInts, kInt64s, kBools, kHalves, kUInt32s, kUInt64s}) {
    for (const std::int64_t value : proto.integers(list)) bytes.append(reinterpret_cast<const char*>(&value), width);
  }
  return memory_source(std::move(bytes));
}

SourcePtr elements_of(const Message& proto, DType dtype, std::uint64_t size) {
  if (const SourcePtr content = proto.bytes(field::kContent); content && content->size() > 0) return content;
  const std::size_t width = size_of(dtype);
  switch (dtype) {
    case D::kFloat32: return padded(proto.fixed_array(field::kFloats), width, size);
    case D::kFloat64: return padded(proto.fixed_array(field::kDoubles), width, size);
    case D::kComplex64: return padded(proto.fixed_array(field::kComplex64s), width, size);
    case D::kComplex128: return padded(proto.fixed_array(field::kComplex128s), width, size);
    default: break;
  }
  if (proto.has(field::kFloat8s)) return padded(proto.fixed_array(field::kFloat8s), width, size);
  return deferred_source(size, [=] { return padded(from_varints(proto, width), width, size); });
}

std::vector<std::string> strings_of(const Message& proto, std::uint64_t count) {
  std::vector<std::string> strings = proto.strings(field::kStrings);
  if (const SourcePtr content = proto.bytes(field::kContent); content && content->size() > 0) {
    Cursor in(content);
    std::vector<std::uint64_t> lengths;
    lengths.reserve(std::min(count, in.remaining()));
    for (std::uint64_t i = 0; i < count; ++i) lengths.push_back(in.varint());
    for (const std::uint64_t length : lengths) strings.emplace_back(in.take(length));
  }
  if (strings.size() > count) damaged("it lists {} strings, but its shape has {}", strings.size(), count);
  const std::string last = strings.empty() ? "" : strings.back();
  if (last.size() * (count - strings.size()) > INT32_MAX) fail("its repeated string expands past the limit of 2 GiB");
  strings.resize(count, last);
  return strings;
}

/// TensorFlow's OrderedCode for a signed number.
void append_ordered(std::string& key, std::int64_t value) {
  int size = 1;
  while (size < 8 && (value >> (7 * size - 1)) != (value < 0 ? -1 : 0)) ++size;
  const std::uint64_t marked = static_cast<std::uint64_t>(value) ^ (((std::uint64_t{1} << size) - 1) << (7 * size));
  for (int i = size - 1; i >= 0; --i) key += static_cast<char>(marked >> (8 * i));
}

}  // namespace

std::optional<DType> dtype_from(std::int64_t code) {
  return dtype_for(kTypes, code > kReference ? code - kReference : code);
}

std::optional<std::int64_t> code_of(DType dtype) { return code_for(kTypes, dtype); }

std::string type_name(std::int64_t code) {
  if (const auto dtype = dtype_from(code)) return std::string(name_of(*dtype));
  return code >= 0 && code < std::ssize(kTypeNames) ? lower(kTypeNames[code]) : text("type {}", code);
}

std::optional<std::int64_t> code_from_name(std::string_view name) {
  if (!name.starts_with("DT_")) return std::nullopt;
  const bool reference = name.ends_with("_REF");
  const auto* found = std::ranges::find(kTypeNames, name.substr(3, name.size() - (reference ? 7 : 3)));
  if (found == kTypeNames.end()) return std::nullopt;
  return (found - kTypeNames.begin()) + (reference ? kReference : 0);
}

Shape read_shape(const Message& shape) {
  Shape sizes;
  for (const Message& dimension : shape.messages(2)) sizes.push_back(dimension.integer(1));
  return sizes;
}

Message shape_message(const Shape& shape) {
  Message message;
  for (const std::int64_t size : shape) message.add_message(2, Message().add_integer(1, size));
  return message;
}

Tensor read_tensor(const Message& proto, DType dtype, Shape shape) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  if (is_text(dtype)) {
    tensor.source = memory_source({});
    tensor.strings = [proto, count = tensor.count()] { return strings_of(proto, count); };
  } else {
    tensor.source = elements_of(proto, dtype, byte_size(dtype, tensor.shape));
  }
  return tensor;
}

Tensor read_tensor(const Message& proto) {
  const auto dtype = dtype_from(proto.integer(field::kDtype));
  if (!dtype) fail("its dtype, {}, is not supported", type_name(proto.integer(field::kDtype)));
  return read_tensor(proto, *dtype, read_shape(proto.message(field::kShape)));
}

Message tensor_message(const Tensor& tensor) {
  const auto code = code_of(tensor.dtype);
  if (!code || tensor.dtype == D::kVariant)
    fail("tensor {} is {}, which a graph cannot hold", quote(tensor.name), name_of(tensor.dtype));
  Message proto;
  proto.add_integer(field::kDtype, *code).add_message(field::kShape, shape_message(tensor.shape));
  if (tensor.dtype != D::kString) return proto.add_bytes(field::kContent, tensor.source);
  for (std::string& string : tensor.strings()) proto.add_string(field::kStrings, std::move(string));
  return proto;
}

Slice::Slice(std::string_view name, const Message& proto, const Shape& whole) : key(1, '\0') {
  const std::vector<Message> extents = proto.messages(1);
  if (extents.size() != whole.size())
    damaged("a slice has {} dimensions, but the tensor has {}", extents.size(), whole.size());
  for (const char c : name) {
    key += c;
    if (c == '\0' || c == '\xff') key += static_cast<char>(~c);
  }
  key.append("\0\1", 2);
  key += static_cast<char>(!whole.empty());
  if (!whole.empty()) key += static_cast<char>(whole.size());
  for (std::size_t i = 0; i < whole.size(); ++i) {
    const bool partial = extents[i].has(2);
    start.push_back(extents[i].integer(1));
    shape.push_back(partial ? extents[i].integer(2) : whole[i]);
    append_ordered(key, start[i]);
    append_ordered(key, partial ? shape[i] : -1);
  }
}

}  // namespace tensorkeep::tf
