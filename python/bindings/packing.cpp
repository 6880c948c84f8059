// Turns a Python state into a Checkpoint. Python pickles the structure, with a number in the place of each tensor,
// and our own pickle reader takes it from there.

#include <set>

#include "bindings.h"
#include "containers/pickle.h"
#include "conventions/roles.h"
#include "core/tree.h"
#include "core/views.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/store/device.h"

namespace tensorkeep::python {
namespace {

using Kind = Value::Kind;
using Array = nb::ndarray<nb::ro, nb::device::cpu>;

nb::object view_of(ByteSpan memory) {
  return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(memory.data()),
                                           static_cast<Py_ssize_t>(memory.size()), PyBUF_WRITE));
}

/// An object of _devices.py's Copier.
class PythonDevice final : public Device {
 public:
  explicit PythonDevice(nb::object copier) : copier_(shared_object(std::move(copier))) {}

  std::shared_ptr<void> pin(ByteSpan memory) override {
    const nb::gil_scoped_acquire gil;
    return shared_object(copier_->attr("pin")(view_of(memory)));
  }

  void wait() override {
    const nb::gil_scoped_acquire gil;
    copier_->attr("wait")();
  }

 private:
  std::shared_ptr<nb::object> copier_;
};

/// An object of its DeviceTensor, which the framework copies straight into our buffer.
class PythonDeviceSource final : public DeviceSource {
 public:
  PythonDeviceSource(std::shared_ptr<Device> device, nb::object tensor, std::uint64_t size)
      : DeviceSource(std::move(device), size), tensor_(shared_object(std::move(tensor))) {}

  void start_copy(ByteSpan out) const override {
    const nb::gil_scoped_acquire gil;
    tensor_->attr("start_copy")(view_of(out));
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    const nb::gil_scoped_acquire gil;
    tensor_->attr("read")(offset, view_of(out));
  }

  std::shared_ptr<nb::object> tensor_;
};

SourcePtr source_of(const Array& array) {
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const Shape strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  std::size_t span = array.size() > 0;
  for (std::size_t i = 0; i < shape.size() && array.size() > 0; ++i) span += (shape[i] - 1) * strides[i];
  const ByteView memory(static_cast<const std::byte*>(array.data()), span * array.itemsize());
  return strided(borrowed_source(memory, std::make_shared<Array>(array)), array.itemsize(), shape, strides);
}

class LeafReader {
 public:
  /// From (content, dtype, shape, is_numpy, placement).
  Tensor tensor_from(const nb::handle& leaf) {
    const nb::object content = leaf[0];
    Tensor tensor{.dtype = parse_dtype(nb::cast<std::string>(leaf[1])),
                  .shape = nb::cast<Shape>(leaf[2]),
                  .placement = placement_from(leaf[4])};
    if (is_text(tensor.dtype)) {
      std::vector<std::string> strings;
      for (const nb::handle string : content) strings.push_back(to_string(nb::cast<nb::bytes>(string)));
      const DType dtype = tensor.dtype;
      tensor = make_string_tensor("", tensor.shape, std::move(strings));
      tensor.dtype = dtype;
    } else if (nb::isinstance<nb::list>(content)) {
      take_boxes(content, tensor);
    } else {
      tensor.source = source_from(content, byte_size(tensor.dtype, tensor.shape));
    }
    if (tensor.source->size() != byte_size(tensor.dtype, tensor.shape))
      throw nb::value_error("a tensor's size does not fit its dtype and shape");
    return tensor;
  }

 private:
  SourcePtr source_from(const nb::object& content, std::uint64_t size) {
    if (nb::isinstance<Data>(content)) return nb::cast<Data>(content).source;
    if (!nb::hasattr(content, "start_copy")) return source_of(nb::cast<Array>(content, false));
    const nb::object copier = content.attr("copier");
    std::shared_ptr<Device>& device = devices_[copier.ptr()];
    if (!device) device = std::make_shared<PythonDevice>(copier);
    return std::make_shared<PythonDeviceSource>(device, content, size);
  }

  /// From leaves that are each one box. Without a placement of its own, the tensor is what they make up.
  void take_boxes(const nb::handle& leaves, Tensor& tensor) {
    std::vector<Piece> pieces;
    std::vector<SourcePtr> sources;
    for (const nb::handle leaf : leaves) {
      const Tensor box = tensor_from(leaf);
      pieces.push_back({box.placement.value_or(Placement()).start, box.shape, box.source});
      sources.push_back(box.source);
      if (tensor.placement) tensor.placement->boxes.push_back({pieces.back().start, box.shape});
    }
    tensor.source = tensor.placement ? concatenate(std::move(sources))
                                     : assemble(std::move(pieces), size_of(tensor.dtype), tensor.shape);
  }

  std::map<PyObject*, std::shared_ptr<Device>> devices_;
};

class Packer {
 public:
  /// `frameworks` names one for each leaf, and `roles` maps paths to the roles that Python knows.
  Packer(const nb::list& leaves, const nb::list& frameworks, const nb::dict& roles) {
    for (const nb::handle name : frameworks) leaf_frameworks_.push_back(framework_named(nb::cast<std::string>(name)));
    for (const auto& [path, role] : roles)
      checkpoint_.stated_roles[to_string(nb::cast<nb::bytes>(path))] = parse_role(nb::cast<std::string>(role));
    LeafReader reader;
    for (const nb::handle leaf : leaves) leaves_.emplace_back(reader.tensor_from(leaf), nb::cast<bool>(leaf[3]));
  }

  Checkpoint pack(const Value& unpickled) {
    checkpoint_.tree = convert(unpickled, "");
    assign_roles(checkpoint_);
    checkpoint_.framework = framework_of_weights();
    return std::move(checkpoint_);
  }

 private:
  /// Unknown if they are of several. The rest does not count: any state may hold PyTorch's random generator.
  Framework framework_of_weights() const {
    std::set<Framework> found;
    for (std::size_t i = 0; i < tensor_frameworks_.size(); ++i) {
      if (checkpoint_.tensors[i].role == Role::kModel) found.insert(tensor_frameworks_[i]);
    }
    found.erase(Framework::kUnknown);
    return found.size() == 1 ? *found.begin() : Framework::kUnknown;
  }

  Value convert(const Value& value, const std::string& path) {
    return transform(
        value,
        [&](const Value& child, const std::string& at) -> std::optional<Value> {
          if (!child.is(Kind::kObject)) return std::nullopt;
          const std::string type = child.class_name();
          if (type == kPersistentId)
            return add(child.instance()->arguments.item(0).integer(), at.empty() ? "tensor" : at);
          if (type == "tensorkeep._opaque.OpaqueClass") return class_from(child);
          return type == "tensorkeep._opaque.Opaque" ? std::optional(convert(object_from(child), at)) : std::nullopt;
        },
        path);
  }

  static Value class_from(const Value& opaque) {
    return Value::class_named(opaque.at("module").str(), opaque.at("name").str());
  }

  /// What tk.load() could not build goes back into the file as it came.
  static Value object_from(const Value& opaque) {
    const Value& type = opaque.at("type");
    return {Kind::kObject, Value::Node{.items = opaque["items"].items(),
                                       .entries = opaque["entries"].entries(),
                                       .instance = Value::Instance{.type = type.class_name().ends_with("OpaqueClass")
                                                                               ? class_from(type)
                                                                               : object_from(type),
                                                                   .arguments = opaque["args"],
                                                                   .state = opaque["state"],
                                                                   .allocated = opaque["allocated"].truthy()},
                                       .identity = opaque.node().identity}};
  }

  Value add(std::int64_t index, const std::string& name) {
    if (!names_.insert(name).second) fail("two tensors would both be named {}", quote(name));
    const auto& [tensor, is_numpy] = leaves_.at(index);
    checkpoint_.tensors.push_back(tensor);
    tensor_frameworks_.push_back(leaf_frameworks_.at(index));
    checkpoint_.tensors.back().name = checkpoint_.tensors.back().stored_name = name;
    Value leaf = Value::tensor(name);
    if (is_numpy) leaf.node().instance = Value::Instance{.state = Value::map({{"numpy", true}})};
    return leaf;
  }

  std::vector<std::pair<Tensor, bool>> leaves_;
  std::vector<Framework> leaf_frameworks_;
  std::vector<Framework> tensor_frameworks_;
  std::set<std::string> names_;
  Checkpoint checkpoint_{.path = "the state"};
};

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("pack",
             [](const nb::bytes& pickle, const nb::list& leaves, const nb::list& frameworks, const nb::dict& roles) {
               Cursor in(memory_source(to_string(pickle)));
               return Packer(leaves, frameworks, roles).pack(read_pickle(in));
             });
}

}  // namespace tensorkeep::python
