#include "formats/numpy.h"

#include <utf8proc.h>

#include <array>

#include "containers/json.h"
#include "containers/pickle.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/numbers.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "core/view_batches.h"
#include "core/views.h"
#include "formats/torch/rebuild.h"
#include "io/cursor.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using D = DType;

constexpr DTypeCode<std::string_view> kNumpyTypes[] = {
    {"b1", D::kBool},    {"i1", D::kInt8},    {"i2", D::kInt16},     {"i4", D::kInt32},       {"i8", D::kInt64},
    {"u1", D::kUInt8},   {"u2", D::kUInt16},  {"u4", D::kUInt32},    {"u8", D::kUInt64},      {"f2", D::kFloat16},
    {"f4", D::kFloat32}, {"f8", D::kFloat64}, {"c8", D::kComplex64}, {"c16", D::kComplex128},
};

constexpr std::string_view kMagic = "\x93NUMPY";

class Packed final : public ElementSource {
 public:
  Packed(const SourcePtr& elements, const DTypeInfo& type)
      : ElementSource({elements}, round_up(elements->size(), type.block_elements) / type.block_elements,
                      type.block_bytes),
        in_block_(type.block_elements) {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const Source& elements = *inputs()[0];
    std::string bytes =
        read_range(elements, first * in_block_, std::min(count * in_block_, elements.size() - first * in_block_));
    bytes.resize(count * in_block_);
    const std::size_t bits = 8 * element_size() / in_block_;
    for (std::size_t block = 0; block < count; ++block) {
      std::uint32_t word = 0;
      for (std::size_t i = 0; i < in_block_; ++i)
        word |= (static_cast<std::uint8_t>(bytes[block * in_block_ + i]) & ((1U << bits) - 1)) << (i * bits);
      std::memcpy(out + block * element_size(), &word, element_size());
    }
  }

  std::uint64_t in_block_;
};

class Unpacked final : public ElementSource {
 public:
  Unpacked(const SourcePtr& blocks, const DTypeInfo& type)
      : ElementSource({blocks}, blocks->size() / type.block_bytes, type.block_elements),
        block_bytes_(type.block_bytes) {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const std::string blocks = read_range(*inputs()[0], first * block_bytes_, count * block_bytes_);
    const std::size_t bits = 8 * block_bytes_ / element_size();
    for (std::size_t block = 0; block < count; ++block) {
      std::uint32_t word = 0;
      std::memcpy(&word, &blocks[block * block_bytes_], block_bytes_);
      for (std::size_t i = 0; i < element_size(); ++i)
        *out++ = static_cast<std::byte>((word >> (i * bits)) & ((1U << bits) - 1));
    }
  }

  std::size_t block_bytes_;
};

void append_utf8(std::string& out, std::int32_t point) {
  std::array<utf8proc_uint8_t, 4> units{};
  out.append(units.begin(), units.begin() + utf8proc_encode_char(point, units.data()));
}

/// Elements of `width` characters, padded with zeros; a character takes `unit` bytes.
std::vector<std::string> read_strings(const Source& stored, std::uint64_t count, std::size_t width, std::size_t unit) {
  const std::string bytes = read_all(stored);
  std::vector<std::string> strings(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (unit == 1) strings[i] = bytes.substr(i * width, width);
    for (std::size_t c = 0; unit == 4 && c < width; ++c)
      append_utf8(strings[i], load<std::int32_t>(&bytes[4 * (i * width + c)]));
    strings[i].resize(strings[i].find_last_not_of('\0') + 1);
  }
  return strings;
}

struct NpyHeader {
  /// A dtype such as "f4" is a letter and a number. Both are empty for records.
  std::string letter;
  std::string number;
  Shape shape;
  bool big_endian;
  bool fortran;
};

NpyHeader read_npy_header(Cursor& in) {
  static const Pattern kType(R"(['"]descr['"]\s*:\s*(?:['"]([<>|=]?)([A-Za-z])(\d{0,9})|\[))");
  static const Pattern kOrder(R"(['"]fortran_order['"]\s*:\s*(True|False))");
  static const Pattern kShape(R"(['"]shape['"]\s*:\s*\(([\d\sL,]*)\))");
  static const Pattern kNumber(R"(\d+)");
  if (in.take(kMagic.size()) != kMagic) damaged("not an npy array");
  const std::uint32_t size = in.take(2)[0] == 1 ? in.number<std::uint16_t>() : in.number<std::uint32_t>();
  if (size > limits::kNpyHeaderBytes)
    damaged("the npy header has {} bytes; the limit is {}", size, limits::kNpyHeaderBytes);
  const std::string literal(in.take(size));
  const auto type = kType.search(literal);
  const auto order = kOrder.search(literal);
  const auto dimensions = kShape.search(literal);
  if (!type || !order || !dimensions) damaged("malformed npy header {}", quote(trim(literal)));
  NpyHeader header{.letter = std::string((*type)[2]),
                   .number = std::string((*type)[3]),
                   .big_endian = (*type)[1] == ">",
                   .fortran = (*order)[1] == "True"};
  for (const auto& number : kNumber.find_all((*dimensions)[1]))
    header.shape.push_back(parse_int(number[0]).value_or(-1));
  return header;
}

/// Returns nothing for an array of objects or records, which is not a tensor.
std::optional<Tensor> read_array(const std::string& name, const NpyHeader& header, Cursor& in, ViewBatches& batches) {
  Tensor tensor{.name = name, .shape = header.shape};
  if (header.letter == "U" || header.letter == "S") {
    const std::size_t unit = header.letter == "U" ? 4 : 1;
    const std::size_t width = parse_int(header.number).value_or(0);
    if (width == 0 || width * unit > kBlockBytes) return std::nullopt;
    const SourcePtr stored = byte_swapped(in.take_lazily(in.remaining()), header.big_endian ? unit : 1);
    const SourcePtr ordered = header.fortran
                                  ? from_fortran_order(stored, width * unit, tensor.shape)
                                  : strided(stored, width * unit, tensor.shape, contiguous_strides(tensor.shape));
    tensor.dtype = D::kString;
    tensor.source = memory_source({});
    tensor.strings = [=, count = tensor.count()] { return read_strings(*ordered, count, width, unit); };
    return tensor;
  }
  const std::string code = header.letter + header.number;
  // NumPy has no bfloat16 of its own, and saves that of ml_dtypes as two anonymous bytes.
  const auto dtype = code == "V2" ? D::kBFloat16 : dtype_from_numpy(code);
  if (!dtype) return std::nullopt;
  tensor.dtype = *dtype;
  tensor.source =
      numpy_elements(in.take_lazily(byte_size(*dtype, tensor.shape)), *dtype, tensor.shape, header.big_endian, false);
  if (header.fortran)
    tensor.source = batches.strided(tensor.source, size_of(*dtype), tensor.shape, fortran_strides(tensor.shape));
  return tensor;
}

/// Replaces each pickled array of objects with the list of them, or with its one object if it has no dimensions.
Value without_object_arrays(const Value& unpickled) {
  return transform(unpickled, [](const Value& value, const std::string&) -> std::optional<Value> {
    if (!value.instance() || !value.class_name().ends_with(".multiarray._reconstruct")) return std::nullopt;
    const Value& state = value.instance()->state;
    if (!state.item(4).is(Value::Kind::kList)) return value;
    return without_object_arrays(state.item(1).items().empty() ? state.item(4).item(0) : state.item(4));
  });
}

/// The arrays inside an array of objects, which is how NumPy saves a dict or a ragged list of weights.
std::vector<Tensor> read_pickled_arrays(const std::string& name, Cursor& in) {
  Value tree = Value::map({{name, without_object_arrays(torch::unpickle(in))}});
  // Tensors that were pickled without torch.save hide their data in a pickle of its own.
  tree = transform(tree, [](const Value& value, const std::string&) {
    return value.class_name().starts_with("torch.") ? std::optional(Value()) : std::nullopt;
  });
  const auto no_storage = [](const std::string&) -> SourcePtr { damaged("its pickle names a PyTorch storage"); };
  return torch::rebuild(tree, no_storage, false).tensors;
}

void add_array(Checkpoint& checkpoint, const std::string& name, const SourcePtr& file, bool checksummed,
               ViewBatches& batches) {
  const auto warn = [&](std::string_view what) {
    checkpoint.warnings.push_back(text("array {} {}", quote(name), what));
  };
  std::vector<Tensor> tensors;
  with_context("array " + quote(name), [&] {
    Cursor in(file, 0, 128);
    const NpyHeader header = read_npy_header(in);
    if (auto tensor = read_array(name, header, in, batches)) {
      if (tensor->dtype == D::kBFloat16) warn("has the untyped dtype V2, which is read as bfloat16");
      tensors.push_back(*std::move(tensor));
      return;
    }
    if (header.letter == "O") {
      Cursor pickle(in.take_lazily(in.remaining()));
      tensors = read_pickled_arrays(name, pickle);
      file->verify();
    }
    warn(tensors.empty()
             ? "holds Python objects, records or dates; it is not a tensor, and is left out"
             : "holds Python objects; the arrays among them are read by their paths, and the rest is left out");
  });
  for (Tensor& tensor : tensors) {
    tensor.checksummed = checksummed;
    checkpoint.tensors.push_back(std::move(tensor));
  }
}

std::optional<Checkpoint> read_numpy(const Input& input) {
  Checkpoint checkpoint{.description = "NumPy npz"};
  const ZipReader* zip = input.zip();
  ViewBatches batches;
  const auto is_array = [](const ZipReader::Member& member) { return member.name.ends_with(".npy"); };
  if (input.head.starts_with(kMagic)) {
    checkpoint.description = "NumPy npy";
    add_array(checkpoint, without_suffix(base_name(input.path), ".npy"), input.file, false, batches);
  } else if (zip && (zip->members().empty() || std::ranges::any_of(zip->members(), is_array))) {
    check_tensor_count(std::ranges::count_if(zip->members(), is_array));
    for (const ZipReader::Member& member : zip->members()) {
      if (is_array(member)) {
        add_array(checkpoint, without_suffix(member.name, ".npy"), zip->open(member), zip->has_checksums(), batches);
      } else if (!member.name.ends_with('/')) {
        checkpoint.warnings.push_back(text("member {} is not an array, and is left out", quote(member.name)));
      }
    }
    if (zip->comment().starts_with("{\"")) metadata_from_json(zip->comment(), checkpoint);
  } else {
    return std::nullopt;
  }
  assign_roles(checkpoint);
  return checkpoint;
}

SourcePtr npy_file(const Tensor& tensor) {
  std::string type = text("<{}", numpy_code(tensor.dtype).value_or(""));
  SourcePtr data = tensor.source;
  if (tensor.dtype == D::kString) {
    const auto strings = tensor.strings();
    std::size_t width = 1;
    for (const std::string& string : strings) width = std::max(width, string.size());
    std::string padded;
    for (const std::string& string : strings) {
      if (string.ends_with('\0'))
        fail("NumPy would cut the zero byte off the end of a string in {}\n  hint: --drop it", quote(tensor.name));
      padded.append(string).append(width - string.size(), '\0');
    }
    type = text("|S{}", width);
    data = memory_source(std::move(padded));
  }
  std::string dimensions;
  for (const std::int64_t size : tensor.shape) dimensions += text("{}, ", size);
  std::string literal = text("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}", type, dimensions);
  literal.resize(round_up(10 + literal.size() + 1, 64) - 11, ' ');
  std::string header(kMagic);
  append<std::uint16_t>(header, 1);
  append(header, static_cast<std::uint16_t>(literal.size() + 1));
  return concatenate({memory_source(header + literal + "\n"), data});
}

OutputPlan write_numpy(const Checkpoint& checkpoint, const Target& target) {
  Layout layout;
  if (extension_of(target.path) == ".npy") {
    if (checkpoint.tensors.size() != 1) {
      fail("{}: an npy file holds one array, not {}\n  hint: write an .npz, or choose one with --keep", target.path,
           checkpoint.tensors.size());
    }
    layout.add(npy_file(checkpoint.tensors[0]));
  } else {
    ZipWriter zip;
    for (const Tensor& tensor : checkpoint.tensors) {
      // Whoever unpacks the archive gets files of these names.
      if (!is_utf8(tensor.name) || tensor.name.find('\0') != std::string::npos || tensor.name.starts_with('/') ||
          contains("/" + replace_all(tensor.name, "\\", "/"), "/../")) {
        fail("the name {} is not safe as a zip member's\n  hint: change it with --rename", quote(tensor.name));
      }
      zip.add(tensor.name + ".npy", npy_file(tensor));
    }
    std::string comment = checkpoint.metadata.empty() ? "" : metadata_to_json(checkpoint);
    if (comment.size() > UINT16_MAX) {
      target.observer.note(
          text("left out the metadata, which takes {}: npz has room for 64 KiB", human_size(comment.size())));
      comment.clear();
    }
    layout = zip.finish(comment);
  }
  OutputPlan plan;
  plan.add(target.path, std::move(layout));
  return plan;
}

}  // namespace

std::optional<DType> dtype_from_numpy(std::string_view code) { return dtype_for(kNumpyTypes, code); }

std::optional<std::string_view> numpy_code(DType dtype) { return code_for(kNumpyTypes, dtype); }

std::optional<DType> find_ml_dtype(std::string_view name) {
  const auto dtype = find_dtype(name);
  const bool is_number = name.starts_with("float") || name.starts_with("int") || name.starts_with("uint");
  return dtype && (is_number || numpy_code(*dtype) || dtype == D::kBFloat16) ? dtype : std::nullopt;
}

std::size_t unpacked_size_of(DType dtype) { return info(dtype).block_elements > 1 ? 1 : size_of(dtype); }

SourcePtr packed(const SourcePtr& elements, DType dtype) {
  return info(dtype).block_elements > 1 ? std::make_shared<Packed>(elements, info(dtype)) : elements;
}

SourcePtr unpacked(const Tensor& tensor) {
  if (info(tensor.dtype).block_elements == 1) return tensor.source;
  return slice(std::make_shared<Unpacked>(tensor.source, info(tensor.dtype)), 0, tensor.count());
}

Value number_from(DType dtype, const std::string& element) {
  double number = 0;
  widen(dtype, bytes_of(element).data(), 1, &number);
  if (dtype == D::kBool) return number != 0;
  if (!is_integer(dtype)) return number;
  if (element.size() < 8) return static_cast<std::int64_t>(number);
  const bool is_signed_too = dtype == D::kInt64 || number < 0x1p63;
  return is_signed_too ? Value(load<std::int64_t>(element.data())) : Value(Value::Kind::kBigInt, element + '\0');
}

SourcePtr numpy_elements(SourcePtr stored, DType dtype, const Shape& shape, bool big_endian, bool fortran_order) {
  if (big_endian) stored = byte_swapped(stored, size_of(component_of(dtype)));
  return fortran_order ? from_fortran_order(stored, size_of(dtype), shape) : stored;
}

Format npz_format() {
  return {.name = "npz",
          .extensions = {".npz", ".npy"},
          .default_file = "model.npz",
          .read = read_numpy,
          .write = write_numpy,
          .holds = [](DType dtype) { return dtype == D::kString || numpy_code(dtype).has_value(); },
          .keeps_metadata = true};
}

}  // namespace tensorkeep
