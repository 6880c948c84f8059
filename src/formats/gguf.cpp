#include "formats/gguf.h"

#include <array>

#include "conventions/tensor_facts.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "io/cursor.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using D = DType;
using std::uint32_t;
using std::uint64_t;

constexpr DTypeCode<uint32_t> kGgufTypes[] = {
    {0, D::kFloat32}, {1, D::kFloat16}, {2, D::kQ4_0},     {3, D::kQ4_1},    {6, D::kQ5_0},      {7, D::kQ5_1},
    {8, D::kQ8_0},    {9, D::kQ8_1},    {10, D::kQ2_K},    {11, D::kQ3_K},   {12, D::kQ4_K},     {13, D::kQ5_K},
    {14, D::kQ6_K},   {15, D::kQ8_K},   {16, D::kIQ2_XXS}, {17, D::kIQ2_XS}, {18, D::kIQ3_XXS},  {19, D::kIQ1_S},
    {20, D::kIQ4_NL}, {21, D::kIQ3_S},  {22, D::kIQ2_S},   {23, D::kIQ4_XS}, {24, D::kInt8},     {25, D::kInt16},
    {26, D::kInt32},  {27, D::kInt64},  {28, D::kFloat64}, {29, D::kIQ1_M},  {30, D::kBFloat16}, {34, D::kTQ1_0},
    {35, D::kTQ2_0},  {39, D::kMXFP4},  {40, D::kNVFP4},   {41, D::kQ1_0},
};

// NOLINTNEXTLINE(performance-enum-size): as stored.
enum ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };
constexpr std::array<uint64_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
constexpr std::string_view kOurs = "tensorkeep.";

/// The key that says what most weights are stored as, and its values for those that are not quantised.
constexpr std::string_view kFileTypeKey = "general.file_type";
constexpr DTypeCode<uint32_t> kFileTypes[] = {{0, D::kFloat32}, {1, D::kFloat16}, {32, D::kBFloat16}};

struct Pair {
  std::string key;
  Value shown;       ///< An array is only described.
  SourcePtr stored;  ///< The whole pair, key and all.
};

struct GgufOrigin final : Origin {
  std::vector<Pair> pairs;
  uint64_t alignment = 32;
  std::optional<DType> matrix_dtype;

  std::string summary() const override {
    return text("the GGUF settings and vocabulary ({})", count_of(pairs.size(), "key"));
  }

  Value describe() const override {
    const Value settings = Value::map();
    for (const Pair& pair : pairs) settings.add(pair.key, pair.shown);
    return Value::map({{"settings", settings}});
  }
};

/// The dtype that all matrices share, if they do, but for those that are float32 in a file of any type.
std::optional<DType> matrix_dtype(const Checkpoint& checkpoint) {
  std::optional<DType> shared;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.shape.size() < 2 || tensor.needs_float32 || is_integer(tensor.dtype)) continue;
    if (shared && shared != tensor.dtype) return std::nullopt;
    shared = tensor.dtype;
  }
  return shared;
}

std::string read_string(Cursor& in) {
  const auto size = in.number<uint64_t>();
  if (size > limits::kHeaderBytes) damaged("a string has {} bytes; the limit is {}", size, limits::kHeaderBytes);
  return std::string(in.take(size));
}

Value read_value(Cursor& in, uint32_t type, int depth) {
  switch (type) {
    case kU8: return in.number<std::uint8_t>();
    case kI8: return in.number<std::int8_t>();
    case kU16: return in.number<std::uint16_t>();
    case kI16: return in.number<std::int16_t>();
    case kU32: return in.number<uint32_t>();
    case kI32: return in.number<std::int32_t>();
    case kU64:
    case kI64: return in.number<std::int64_t>();
    case kF32: return double{in.number<float>()};
    case kF64: return in.number<double>();
    case kBool: return in.number<std::uint8_t>() != 0;
    case kString: return read_string(in);
    case kArray: break;
    default: damaged("unknown value type {}", type);
  }
  const auto element = in.number<uint32_t>();
  const auto count = in.number<uint64_t>();
  if (depth > limits::kNesting) fail("arrays nest deeper than the limit of {}", limits::kNesting);
  if (element >= kValueBytes.size() || count > in.remaining())
    damaged("an array of type {} claims {} items", element, count);
  in.skip(count * kValueBytes[element]);
  for (uint64_t i = 0; kValueBytes[element] == 0 && i < count; ++i) {
    element == kString ? in.skip(in.number<uint64_t>()) : static_cast<void>(read_value(in, element, depth + 1));
  }
  return text("<array of {}>", count);
}

Tensor read_record(Cursor& in) {
  Tensor tensor{.name = read_string(in)};
  const auto rank = in.number<uint32_t>();
  if (rank > limits::kRank)
    damaged("tensor {} claims {} dimensions; the limit is {}", quote(tensor.name), rank, limits::kRank);
  tensor.shape.resize(rank);
  for (uint32_t i = rank; i-- > 0;) tensor.shape[i] = in.number<std::int64_t>();
  const auto type = in.number<uint32_t>();
  const auto dtype = dtype_for(kGgufTypes, type);
  if (!dtype) fail("tensor {} has the unknown ggml type {}", quote(tensor.name), type);
  tensor.dtype = *dtype;
  return tensor;
}

/// Adds one file's tensors to `checkpoint`, and returns its settings.
std::shared_ptr<GgufOrigin> read_part(const SourcePtr& file, Checkpoint& checkpoint) {
  Cursor in(file, 4, 64 << 10);
  const auto version = in.number<uint32_t>();
  if (version != 2 && version != 3)
    fail("GGUF version {} is not supported{}", version, version >> 24 ? ": the file is big-endian" : "");
  const auto tensor_count = in.number<uint64_t>();
  const auto pair_count = in.number<uint64_t>();
  if (tensor_count > limits::kTensors || pair_count > limits::kTensors) {
    fail("it claims {} tensors and {} keys; the limit is {}", tensor_count, pair_count, limits::kTensors);
  }
  check_tensor_count(checkpoint.tensors.size() + tensor_count);
  auto origin = std::make_shared<GgufOrigin>();
  for (uint64_t i = 0; i < pair_count; ++i) {
    const uint64_t start = in.position();
    Pair pair{.key = read_string(in)};
    pair.shown = read_value(in, in.number<uint32_t>(), 0);
    pair.stored = slice(file, start, in.position() - start);
    if (pair.key == "general.alignment") origin->alignment = pair.shown.integer();
    if (pair.key.starts_with(kOurs)) {
      checkpoint.metadata[pair.key] = pair.shown.str();
    } else {
      origin->pairs.push_back(std::move(pair));
    }
  }
  if (!std::has_single_bit(origin->alignment) || origin->alignment > (1 << 24))
    damaged("impossible alignment {}", origin->alignment);
  std::vector<uint64_t> offsets;
  for (uint64_t i = 0; i < tensor_count; ++i) {
    checkpoint.tensors.push_back(read_record(in));
    offsets.push_back(in.number<uint64_t>());
  }
  const uint64_t data_start = std::min(round_up(in.position(), origin->alignment), file->size());
  const SourcePtr data = slice(file, data_start, file->size() - data_start);
  for (uint64_t i = 0; i < tensor_count; ++i) {
    Tensor& tensor = checkpoint.tensors[checkpoint.tensors.size() - tensor_count + i];
    tensor.source = with_context("tensor " + quote(tensor.name),
                                 [&] { return slice(data, offsets[i], byte_size(tensor.dtype, tensor.shape)); });
  }
  return origin;
}

std::optional<Checkpoint> read_gguf(const Input& input) {
  if (!input.head.starts_with("GGUF")) return std::nullopt;
  Checkpoint checkpoint{.description = "GGUF"};
  auto origin = read_part(input.file, checkpoint);
  const auto split_count = std::ranges::find(origin->pairs, "split.count", &Pair::key);
  if (const std::int64_t parts = split_count == origin->pairs.end() ? 1 : split_count->shown.integer(); parts > 1) {
    const std::string name = base_name(input.path);
    const auto stem = Pattern(R"((.*)-\d{5}-of-\d{5}\.gguf$)").match(name);
    if (!stem) damaged("it is one of {} parts, but is not named like NAME-00001-of-{:05}.gguf", parts, parts);
    checkpoint.tensors.clear();
    for (std::int64_t part = 1; part <= parts; ++part) {
      const std::string part_name = text("{}-{:05}-of-{:05}.gguf", (*stem)[1], part, parts);
      auto settings =
          with_context(part_name, [&] { return read_part(input.open_part(part_name, checkpoint), checkpoint); });
      if (part == 1) origin = std::move(settings);
    }
  }
  std::erase_if(origin->pairs, [](const Pair& pair) { return pair.key.starts_with("split."); });
  checkpoint.framework = Framework::kGgml;
  decide_float32_needs(checkpoint);
  origin->matrix_dtype = matrix_dtype(checkpoint);
  checkpoint.origin = origin;
  return checkpoint;
}

void append_string(std::string& out, std::string_view string) {
  append<uint64_t>(out, string.size());
  out += string;
}

/// The pair that replaces the file type after a cast; else empty.
std::string new_file_type(const Checkpoint& checkpoint, const GgufOrigin& origin) {
  const auto dtype = matrix_dtype(checkpoint);
  const auto code = dtype && dtype != origin.matrix_dtype ? code_for(kFileTypes, *dtype) : std::nullopt;
  std::string pair;
  if (!code) return pair;
  append_string(pair, kFileTypeKey);
  append(pair, kU32);
  append(pair, *code);
  return pair;
}

OutputPlan write_gguf(const Checkpoint& checkpoint, const Target& target) {
  const auto* origin = checkpoint.origin_as<GgufOrigin>();
  if (!origin)
    fail("GGUF is written only from GGUF: it needs an architecture's settings and vocabulary, which {} lacks",
         checkpoint.path);
  std::string start = "GGUF";
  append<uint32_t>(start, 3);
  append<uint64_t>(start, checkpoint.tensors.size());
  append<uint64_t>(start, origin->pairs.size() + checkpoint.metadata.size());
  Layout layout(start);
  const std::string file_type = new_file_type(checkpoint, *origin);
  for (const Pair& pair : origin->pairs) {
    if (pair.key == kFileTypeKey && !file_type.empty()) {
      layout.add(file_type);
    } else {
      layout.add(pair.stored);
    }
  }
  std::string records;
  for (const auto& [key, content] : checkpoint.metadata) {
    append_string(records, key);
    append(records, kString);
    append_string(records, content);
  }
  uint64_t offset = 0;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.name.size() >= 64) fail("the name {} is too long for GGUF, which takes 63 bytes", quote(tensor.name));
    append_string(records, tensor.name);
    append(records, static_cast<uint32_t>(tensor.shape.size()));
    std::for_each(tensor.shape.rbegin(), tensor.shape.rend(), [&](std::int64_t size) { append(records, size); });
    append(records, code_for(kGgufTypes, tensor.dtype).value_or(0));
    append(records, offset);
    offset += round_up(tensor.source->size(), origin->alignment);
  }
  layout.add(std::move(records));
  layout.pad_to(origin->alignment);
  for (const Tensor& tensor : checkpoint.tensors) {
    layout.add(tensor.source);
    layout.pad_to(origin->alignment);
  }
  OutputPlan plan;
  plan.add(target.path, std::move(layout));
  return plan;
}

}  // namespace

Format gguf_format() {
  return {.name = "gguf",
          .extensions = {".gguf"},
          .default_file = "model.gguf",
          .read = read_gguf,
          .write = write_gguf,
          .holds = [](DType dtype) { return code_for(kGgufTypes, dtype).has_value(); },
          .keeps_metadata = true,
          .framework = Framework::kGgml};
}

}  // namespace tensorkeep
