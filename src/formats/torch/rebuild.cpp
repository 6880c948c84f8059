#include "formats/torch/rebuild.h"

#include <array>
#include <map>

#include "containers/pickle.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/numbers.h"
#include "core/tree.h"
#include "core/view_batches.h"
#include "formats/numpy.h"
#include "formats/torch/torch.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {
namespace {

using Kind = Value::Kind;

/// Applies the lazy negation or conjugation that a view may be saved with.
class SignFlipped final : public ElementSource {
 public:
  SignFlipped(const SourcePtr& source, DType dtype, bool negate, bool conjugate)
      : ElementSource({source}, source->size() / size_of(dtype), size_of(dtype)),
        part_size_(size_of(component_of(dtype))),
        flips_{negate, negate != conjugate} {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    inputs()[0]->read(first * element_size(), {out, count * element_size()});
    const std::size_t parts = element_size() / part_size_;
    for (std::size_t i = 0; i < count * parts; ++i) {
      if (flips_[i % parts]) out[(i + 1) * part_size_ - 1] ^= std::byte{0x80};
    }
  }

  std::size_t part_size_;
  std::array<bool, 2> flips_;
};

struct NumpyType {
  DType dtype;
  bool big_endian;

  static std::optional<NumpyType> from(const Value& pickled) {
    if (pickled.class_name() != "numpy.dtype" || !pickled.instance()) return std::nullopt;
    const auto dtype = dtype_from_numpy(pickled.instance()->arguments.item(0).str());
    if (!dtype) return std::nullopt;
    return NumpyType{*dtype, pickled.instance()->state.item(1).str() == ">"};
  }
};

struct PickledArray {
  NumpyType type;
  Value data;
  Value shape;
  bool fortran;

  /// Nothing for any other object, or for an array whose dtype no tensor has.
  static std::optional<PickledArray> from(const std::string& type, const Value& arguments, const Value& state) {
    const bool from_buffer = type.ends_with(".numeric._frombuffer");
    if (!from_buffer &&
        !(type.ends_with(".multiarray._reconstruct") && arguments.item(0).class_name() == "numpy.ndarray"))
      return std::nullopt;
    const auto stored = NumpyType::from(from_buffer ? arguments.item(1) : state.item(2));
    if (!stored) return std::nullopt;
    const Value& data = from_buffer ? arguments.item(0) : state.item(4);
    return PickledArray{.type = *stored,
                        .data = data.instance() ? data.instance()->arguments.item(0) : data,
                        .shape = from_buffer ? arguments.item(2) : state.item(1),
                        .fortran = from_buffer ? arguments.item(3).str() == "F" : state.item(3).truthy()};
  }
};

Value numpy_scalar(const Value& arguments) {
  const auto type = NumpyType::from(arguments.item(0));
  if (!type || !can_widen(type->dtype) || arguments.item(1).str().size() != size_of(type->dtype)) return {};
  std::string bytes = arguments.item(1).str();
  if (type->big_endian) std::ranges::reverse(bytes);
  return number_from(type->dtype, bytes);
}

class Rebuilder {
 public:
  Rebuilder(const OpenStorage& open_storage, bool big_endian) : open_storage_(open_storage), big_endian_(big_endian) {}

  Checkpoint run(const Value& unpickled) {
    checkpoint_.tree = convert(unpickled, "");
    link_views();
    assign_roles(checkpoint_);
    return std::move(checkpoint_);
  }

 private:
  struct Window {
    std::string storage;
    DType dtype;
    std::int64_t offset;
    Shape shape;
    Shape strides;

    auto operator<=>(const Window&) const = default;
  };

  Value convert(const Value& value, const std::string& path) {
    return transform(value, [&](const Value& child, const std::string& at) { return replace(child, at); }, path);
  }

  std::optional<Value> replace(const Value& value, const std::string& path) {
    if (!value.is(Kind::kObject) || &value.node() == passed_over_) return std::nullopt;
    const std::string type = value.class_name();
    const Value& arguments = value.instance()->arguments;
    std::optional<Value> leaf =
        with_context(quote(path), [&] { return leaf_for(type, arguments, value.instance()->state, path); });
    if (leaf) {
      leaf->node().identity = value.node().identity;
      return leaf;
    }
    // Sparse, nested and wrapped tensors stay objects; what they hold is listed, but is not the tensor itself.
    const std::size_t first = checkpoint_.tensors.size();
    passed_over_ = &value.node();
    Value object = convert(value, path);
    passed_over_ = nullptr;
    for (std::size_t i = first; i < checkpoint_.tensors.size() && type.starts_with("torch._"); ++i)
      checkpoint_.tensors[i].encoded = true;
    if (type.starts_with("numpy.") && type.ends_with(".multiarray.scalar"))
      object.node().instance->plain = numpy_scalar(arguments);
    if (type == "torch.Size") object.node().instance->plain = object.instance()->arguments.item(0);
    return object;
  }

  std::optional<Value> leaf_for(const std::string& type, const Value& arguments, const Value& state,
                                const std::string& path) {
    if (type.starts_with("numpy.")) return numpy_array(type, arguments, state, path);
    if (type == kPersistentId) return bare_storage(arguments.item(0), path);
    if (type == "torch._tensor._rebuild_from_type_v2") {
      const auto leaf = leaf_for(arguments.item(0).class_name(), arguments.item(2), {}, path);
      if (leaf) remember(*leaf, "subclass", Value::tuple({arguments.item(1), arguments.item(3)}), path);
      return leaf;
    }
    constexpr std::string_view kPrefix = "torch._utils._rebuild_";
    const std::string_view what = type.starts_with(kPrefix) ? std::string_view(type).substr(kPrefix.size()) : "";
    if (what == "parameter" || what == "parameter_with_state") {
      const Value& data = arguments.item(0);
      if (!data.is(Kind::kObject)) return std::nullopt;
      const auto leaf = leaf_for(data.class_name(), data.instance()->arguments, {}, path);
      if (leaf) remember(*leaf, "parameter", arguments.item(1), path);
      if (leaf && what != "parameter") remember(*leaf, "attributes", arguments.item(3), path);
      return leaf;
    }
    // What lay on a TPU, for one, is saved as its copy on the CPU.
    if (what == "device_tensor_from_cpu_tensor" && arguments.item(0).instance())
      return leaf_for(arguments.item(0).class_name(), arguments.item(0).instance()->arguments, {}, path);
    if (what != "tensor" && what != "tensor_v2" && what != "tensor_v3" && what != "qtensor") return std::nullopt;
    return tensor(what, arguments, path);
  }

  Value tensor(std::string_view what, const Value& arguments, const std::string& path) {
    if (arguments.item(0).class_name() != kPersistentId || !arguments.item(0).instance())
      damaged("a tensor has no storage");
    const StorageId id = StorageId::from(arguments.item(0).instance()->arguments.item(0));
    Window place{id.key, id.dtype, arguments.item(1).integer(), sizes(arguments.item(2)), sizes(arguments.item(3))};
    if (what == "tensor_v3") {
      const std::string name = arguments.item(6).class_name();
      const auto dtype = name.ends_with(kFloat4Pairs) ? DType::kFloat4E2M1FN
                                                      : find_dtype(std::string_view(name).substr(name.rfind('.') + 1));
      if (!dtype || !holds(*dtype)) fail("unknown dtype {}", quote(name));
      place.dtype = *dtype;
    }
    if (!id.window.is_null() && __builtin_add_overflow(place.offset, id.window.item(1).integer(), &place.offset))
      damaged("impossible offset");
    SourcePtr source = view_of(id, place);
    const std::size_t flags_at = what == "tensor_v3" ? 7 : 6;
    const Value flags = what != "qtensor" && arguments.items().size() > flags_at ? arguments.item(flags_at) : Value();
    const bool flipped = flags["neg"].truthy() || flags["conj"].truthy();
    if (flipped && !is_float(component_of(place.dtype)))
      fail("a negated view of {} is not supported", name_of(place.dtype));
    if (flipped)
      source = std::make_shared<SignFlipped>(source, place.dtype, flags["neg"].truthy(), flags["conj"].truthy());
    Shape shape = place.shape;
    if (place.dtype == DType::kFloat4E2M1FN) {
      if (shape.empty()) shape = {1};
      shape.back() = static_cast<std::int64_t>(2 * element_count({shape.back()}));
    }
    Value leaf = add({.dtype = place.dtype, .shape = shape, .source = source}, path);
    if (!flipped && info(place.dtype).block_elements == 1)
      windows_.emplace_back(checkpoint_.tensors.size() - 1, std::move(place));
    if (what == "qtensor") {
      const std::size_t first = checkpoint_.tensors.size();
      remember(leaf, "quantizer", arguments.item(4), path);
      for (std::size_t i = first; i < checkpoint_.tensors.size(); ++i) checkpoint_.tensors[i].encoded = true;
    } else if (what != "tensor" && arguments.item(4).truthy()) {
      remember(leaf, "requires_grad", true, path);
    }
    return leaf;
  }

  static Shape sizes(const Value& value) {
    return (value.class_name() == "torch.Size" && value.instance() ? value.instance()->arguments.item(0) : value)
        .integers();
  }

  Value bare_storage(const Value& persistent, const std::string& path) {
    const StorageId id = StorageId::from(persistent);
    const Window place{id.key, id.dtype, 0, {static_cast<std::int64_t>(id.bytes / size_of(id.dtype))}, {1}};
    Value leaf = add({.dtype = id.dtype, .shape = place.shape, .source = view_of(id, place)}, path);
    remember(leaf, "storage", true, path);
    return leaf;
  }

  SourcePtr view_of(const StorageId& id, const Window& place) {
    SourcePtr& storage = storages_[id.key];
    if (!storage) storage = open_storage_(id.key);
    if (storage->size() < id.bytes) damaged("its storage has {} bytes, not {}", storage->size(), id.bytes);
    SourcePtr& view = views_[place];
    if (!view && (place.dtype == DType::kQUInt4x2 || place.dtype == DType::kQUInt2x4)) {
      const std::uint64_t size = byte_size(place.dtype, place.shape);
      if (place.offset != 0 || place.strides != contiguous_strides(place.shape))
        fail("a view of {} is not supported", name_of(place.dtype));
      view = slice(storage, 0, size);
    }
    if (!view) {
      view = byte_swapped(batches_.strided(storage, size_of(place.dtype), place.shape, place.strides, place.offset),
                          big_endian_ ? size_of(component_of(place.dtype)) : 1);
    }
    return view;
  }

  std::optional<Value> numpy_array(const std::string& type, const Value& arguments, const Value& state,
                                   const std::string& path) {
    const auto array = PickledArray::from(type, arguments, state);
    if (!array) return std::nullopt;
    const auto& [stored, data, dimensions, fortran] = *array;
    const Shape shape = dimensions.integers();
    if (data.str().size() != byte_size(stored.dtype, shape))
      damaged("an array of shape {} has {} bytes", to_string(shape), data.str().size());
    const SourcePtr bytes = borrowed_source(bytes_of(data.str()), std::make_shared<Value>(data));
    Value leaf = add({.dtype = stored.dtype,
                      .shape = shape,
                      .source = numpy_elements(bytes, stored.dtype, shape, stored.big_endian, fortran)},
                     path);
    remember(leaf, "numpy", type.starts_with("numpy._core") ? "numpy._core.multiarray" : "numpy.core.multiarray", path);
    return leaf;
  }

  Value add(Tensor tensor, const std::string& path) {
    if (checkpoint_.tensors.size() == limits::kTensors || path.size() > limits::kNameBytes) {
      fail("over the limit of {} tensors, or of {} bytes in a name", limits::kTensors, limits::kNameBytes);
    }
    const std::string name = path.empty() ? "tensor" : path;
    // Keys such as 1 and "1" give one path.
    const int uses = ++uses_[name];
    tensor.name = uses > 1 ? text("{}#{}", name, uses) : name;
    checkpoint_.tensors.push_back(std::move(tensor));
    return Value::tensor(checkpoint_.tensors.back().name);
  }

  void remember(const Value& leaf, const char* key, const Value& content, const std::string& path) {
    if (!leaf.instance()) leaf.node().instance = Value::Instance{.state = Value::map()};
    leaf.instance()->state.add(key, convert(content, path.empty() ? key : path + "/" + key));
  }

  /// Where one tensor is all of a storage, the others on it become views of that one.
  void link_views() {
    std::map<std::string, std::size_t> bases;
    for (const auto& [index, place] : windows_) {
      if (checkpoint_.tensors[index].source == storages_[place.storage]) bases.emplace(place.storage, index);
    }
    for (const auto& [index, place] : windows_) {
      const auto found = bases.find(place.storage);
      if (found == bases.end()) continue;
      Tensor& tensor = checkpoint_.tensors[index];
      const Tensor& base = checkpoint_.tensors[found->second];
      if (tensor.dtype == base.dtype && (tensor.source != base.source || tensor.shape != base.shape)) {
        tensor.view = View{base.name, place.offset, place.strides};
      }
    }
  }

  const OpenStorage& open_storage_;
  bool big_endian_;
  Checkpoint checkpoint_;
  const Value::Node* passed_over_ = nullptr;
  std::unordered_map<std::string, SourcePtr> storages_;
  std::map<Window, SourcePtr> views_;
  ViewBatches batches_;
  std::vector<std::pair<std::size_t, Window>> windows_;
  std::unordered_map<std::string, int> uses_;
};

}  // namespace

StorageId StorageId::from(const Value& persistent_id) {
  if (persistent_id.item(0).str() != "storage") damaged("unknown persistent id {}", quote(persistent_id.item(0).str()));
  const std::string type = persistent_id.item(1).class_name();
  const auto dtype = dtype_of_storage(std::string_view(type).substr(type.rfind('.') + 1));
  if (!dtype) fail("unknown storage type {}", quote(type));
  return {.key = key_text(persistent_id.item(2), 0),
          .dtype = *dtype,
          .bytes = element_count({persistent_id.item(4).integer()}) * size_of(*dtype),
          .window = persistent_id.items().size() > 5 ? persistent_id.item(5) : Value()};
}

Value unpickle(Cursor& in) {
  return read_pickle(in, [](const Value& object) -> std::uint64_t {
    const Value::Instance& built = *object.instance();
    if (!built.type.is(Kind::kClass) || !built.type.str().starts_with("numpy.")) return 0;
    const auto array = PickledArray::from(object.class_name(), built.arguments, built.state);
    return array ? array->data.str().size() : 0;
  });
}

Checkpoint rebuild(const Value& unpickled, const OpenStorage& open_storage, bool big_endian) {
  return Rebuilder(open_storage, big_endian).run(unpickled);
}

}  // namespace tensorkeep::torch
