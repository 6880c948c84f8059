#include "formats/flax.h"

#include "containers/msgpack.h"
#include "containers/tree_json.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/tree.h"
#include "formats/numpy.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

constexpr int kArrayExtension = 1;
constexpr int kComplex = 2;
constexpr int kScalar = 3;
constexpr std::string_view kChunked = "__msgpack_chunked_array__";
constexpr std::uint64_t kChunkBytes = std::uint64_t{1} << 30;

/// A map whose first key is printable text. There is no magic number.
bool looks_like_flax(std::string_view head) {
  const auto byte = [&](std::size_t at) { return at < head.size() ? static_cast<std::uint8_t>(head[at]) : 0; };
  const auto is_text_byte = [&](std::size_t at) { return byte(at) >= ' '; };
  std::size_t key = 1;
  if (byte(0) == 0xde || byte(0) == 0xdf) {
    key = byte(0) == 0xde ? 3 : 5;
  } else if (byte(0) <= 0x80 || byte(0) > 0x8f) {
    return false;
  }
  if (byte(key) == 0xd9 || byte(key) == 0xdb) return is_text_byte(key + (byte(key) == 0xd9 ? 2 : 5));
  return byte(key) > 0xa0 && byte(key) < 0xc0 && is_text_byte(key + 1);
}

/// Flax writes a list as a map with the keys "0", "1" and so on.
std::vector<Value> numbered(const Value& map) {
  std::vector<Value> items;
  items.reserve(map.entries().size());
  for (std::size_t i = 0; i < map.entries().size(); ++i) items.push_back(map.at(std::to_string(i)));
  return items;
}

Value numbered_map(const std::vector<Value>& items) {
  Value map = Value::map();
  for (const Value& item : items) map.add(std::to_string(map.entries().size()), item);
  return map;
}

class FlaxReader {
 public:
  Checkpoint read(const SourcePtr& file) {
    Cursor in(file, 0, 4096);
    const Value raw =
        read_msgpack(in, [&](int type, const SourcePtr& payload) { return read_extension(type, payload); });
    if (!in.at_end()) damaged("{} bytes follow the msgpack", in.remaining());
    Checkpoint checkpoint{.description = "Flax msgpack"};
    checkpoint.tree = transform(raw, [&](const Value& value, const std::string& path) -> std::optional<Value> {
      if (!value.is(Kind::kTensor) && !value[kChunked].truthy()) return std::nullopt;
      checkpoint.tensors.push_back(value.is(Kind::kTensor) ? array_of(value) : join_chunks(value));
      checkpoint.tensors.back().name = path;
      return Value::tensor(path);
    });
    assign_jax_roles(checkpoint);
    checkpoint.step = step_of_train_state(checkpoint);
    return checkpoint;
  }

 private:
  /// An array becomes a leaf that is named by its number, until its path is known.
  Value read_extension(int type, const SourcePtr& payload) {
    Cursor in(payload, 0, 256);
    if (type == kComplex) return Value::tuple(read_msgpack(in).items());
    if ((type != kArrayExtension && type != kScalar) || in.take(1) != "\x93")
      damaged("unknown msgpack extension {}", type);
    Tensor array{.shape = read_msgpack(in).integers()};
    const std::string name = read_msgpack(in).str();
    const auto dtype = find_ml_dtype(name);
    if (!dtype) fail("unknown dtype {}", quote(name));
    array.dtype = *dtype;
    array.source = packed(read_msgpack_bytes(in), array.dtype);
    arrays_.push_back(std::move(array));
    return Value::tensor(std::to_string(arrays_.size() - 1));
  }

  const Tensor& array_of(const Value& leaf) const {
    if (!leaf.is(Kind::kTensor)) damaged("a chunked array has a chunk that is not an array");
    return arrays_[std::stoul(leaf.str())];
  }

  Tensor join_chunks(const Value& chunked) const {
    Tensor whole{.shape = Value::list(numbered(chunked.at("shape"))).integers()};
    std::vector<SourcePtr> chunks;
    for (const Value& chunk : numbered(chunked.at("chunks"))) {
      whole.dtype = array_of(chunk).dtype;
      chunks.push_back(array_of(chunk).source);
    }
    whole.source = concatenate(std::move(chunks));
    return whole;
  }

  std::vector<Tensor> arrays_;
};

std::optional<Checkpoint> read_flax(const Input& input) {
  return looks_like_flax(input.head) ? std::optional(FlaxReader().read(input.file)) : std::nullopt;
}

void write_array(DType dtype, const Shape& shape, const SourcePtr& data, Layout& out) {
  const std::string start =
      "\x93" + to_msgpack(Value::list_of(shape)) + to_msgpack(name_of(dtype)) + msgpack_bytes_header(data->size());
  out.add(msgpack_extension_header(kArrayExtension, start.size() + data->size()) + start);
  out.add(data);
}

void write_tensor(const Tensor& tensor, Layout& out) {
  const SourcePtr elements = unpacked(tensor);
  if (elements->size() <= kChunkBytes) {
    write_array(tensor.dtype, tensor.shape, elements, out);
    return;
  }
  const std::vector<Value> chunks((elements->size() + kChunkBytes - 1) / kChunkBytes, Value::tensor(""));
  const Value chunked = Value::map({{kChunked, true},
                                    {"shape", numbered_map(Value::list_of(tensor.shape).items())},
                                    {"chunks", numbered_map(chunks)}});
  std::uint64_t done = 0;
  write_msgpack(chunked, out, [&](const Value&) {
    const std::uint64_t size = std::min(kChunkBytes, elements->size() - done);
    write_array(tensor.dtype, {static_cast<std::int64_t>(size / unpacked_size_of(tensor.dtype))},
                slice(elements, done, size), out);
    done += size;
  });
}

/// Flax's state dicts have only maps, with only strings for keys.
Value as_state_dict(const Value& value) {
  if (value.is_sequence()) return as_state_dict(numbered_map(value.items()));
  if (!value.is(Kind::kMap)) return value;
  Value map = Value::map();
  for (const auto& [key, child] : value.entries()) map.add(key_text(key, map.entries().size()), as_state_dict(child));
  return map;
}

/// Slashes in names become levels, as far as they can: beside "kernel", "kernel/Adam" stays one key.
Value nested(const Checkpoint& checkpoint) {
  const auto tensors = checkpoint.by_name();
  std::unordered_map<std::string_view, Value> maps{{"", Value::map()}};
  for (const Tensor& tensor : checkpoint.tensors) {
    const std::string_view name = tensor.name;
    Value parent = maps[""];
    std::size_t key = 0;
    for (int depth = 0; depth < limits::kNesting / 2; ++depth) {
      const std::size_t slash = name.find('/', key);
      if (slash == std::string_view::npos || slash == key || tensors.contains(name.substr(0, slash))) break;
      const auto [map, is_new] = maps.try_emplace(name.substr(0, slash), Value::map());
      if (is_new) parent.add(name.substr(key, slash - key), map->second);
      parent = map->second;
      key = slash + 1;
    }
    parent.add(name.substr(key), Value::tensor(tensor.name));
  }
  return maps[""];
}

OutputPlan write_flax(const Checkpoint& checkpoint, const Target& target) {
  std::vector<std::string> left_out;
  const Value tree =
      checkpoint.tree.is(Kind::kMap) ? as_state_dict(plain_tree(checkpoint.tree, left_out)) : nested(checkpoint);
  const auto tensors = checkpoint.by_name();
  Layout layout;
  write_msgpack(tree, layout, [&](const Value& leaf) { write_tensor(*tensors.at(leaf.str()), layout); });
  OutputPlan plan;
  plan.add(target.path, std::move(layout));
  return plan;
}

bool holds(DType dtype) { return find_ml_dtype(name_of(dtype)).has_value(); }

}  // namespace

std::optional<std::int64_t> step_of_train_state(const Checkpoint& checkpoint) {
  if (checkpoint.tree["step"].is(Kind::kInt)) return checkpoint.tree["step"].integer();
  const Tensor* step = checkpoint.find("step");
  if (!step || step->dtype != DType::kInt32 || !step->shape.empty()) return std::nullopt;
  return step->values<std::int32_t>()[0];
}

Format flax_format() {
  return {.name = "flax",
          .extensions = {".msgpack", ".flax"},
          .default_file = "flax_model.msgpack",
          .read = read_flax,
          .write = write_flax,
          .holds = holds,
          .keeps = Keeps::kPlainValues,
          .framework = Framework::kFlax};
}

}  // namespace tensorkeep
