#include <map>

#include "containers/pickle.h"
#include "formats/numpy.h"
#include "formats/torch/torch.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {
namespace {

Value call(std::string_view module, std::string_view name, std::vector<Value> arguments) {
  return Value::object(Value::class_named(module, name), std::move(arguments));
}

Value no_hooks() { return call("collections", "OrderedDict", {}); }

Value tuple_of(const Shape& sizes) { return Value::tuple({sizes.begin(), sizes.end()}); }

Value pickled_array(const Tensor& tensor, std::string_view module, std::string_view code) {
  const Value dtype = call("numpy", "dtype", {code, false, true});
  dtype.node().instance->state = Value::tuple({3, size_of(tensor.dtype) > 1 ? "<" : "|", {}, {}, {}, -1, -1, 0});
  Value array =
      call(module, "_reconstruct", {Value::class_named("numpy", "ndarray"), tuple_of({0}), Value::bytes("b")});
  array.node().instance->state =
      Value::tuple({1, tuple_of(tensor.shape), dtype, false, Value::bytes(read_all(*tensor.source))});
  return array;
}

/// Gives each tensor leaf the call that rebuilds it, and collects the storages that those calls name.
class Storages {
 public:
  explicit Storages(const Checkpoint& checkpoint) : tensors_(checkpoint.by_name()) {
    for (const Tensor& tensor : checkpoint.tensors) by_stored_name_.emplace(tensor.stored_name, &tensor);
  }

  std::vector<SourcePtr> sources;

  const Tensor& tensor_of(const Value& leaf) const { return *tensors_.at(leaf.str()); }

  Value pickled(const Value& leaf) {
    const Tensor& tensor = tensor_of(leaf);
    if (const auto code = numpy_code(tensor.dtype); code && leaf["numpy"].is(Value::Kind::kString)) {
      return pickled_array(tensor, leaf["numpy"].str(), *code);
    }
    if (leaf["storage"].truthy()) return storage_of(tensor);
    Value result = rebuild_call(tensor, leaf);
    if (const Value& requires_grad = leaf["parameter"]; !requires_grad.is_null()) {
      result = leaf["attributes"].is_null()
                   ? call("torch._utils", "_rebuild_parameter", {result, requires_grad, no_hooks()})
                   : call("torch._utils", "_rebuild_parameter_with_state",
                          {result, requires_grad, no_hooks(), leaf["attributes"]});
    }
    if (const Value& subclass = leaf["subclass"]; !subclass.is_null()) {
      result = call("torch._tensor", "_rebuild_from_type_v2",
                    {result.instance()->type, subclass.item(0), result.instance()->arguments, subclass.item(1)});
    }
    return result;
  }

 private:
  Value rebuild_call(const Tensor& tensor, const Value& leaf) {
    const auto base = tensor.view ? by_stored_name_.find(tensor.view->base) : by_stored_name_.end();
    const bool is_in_pairs = tensor.dtype == DType::kFloat4E2M1FN;
    Shape shape = tensor.shape;
    if (is_in_pairs && (shape.empty() || shape.back() % 2 != 0))
      fail("tensor {} has rows of an odd number of 4-bit floats, which PyTorch cannot hold", quote(tensor.name));
    if (is_in_pairs) shape.back() /= 2;
    const View own{.strides = contiguous_strides(shape)};
    const bool shares = base != by_stored_name_.end() && base->second->dtype == tensor.dtype;
    const View& view = shares ? tensor.view.value_or(own) : own;
    std::vector<Value> arguments{storage_of(shares ? *base->second : tensor), view.offset, tuple_of(shape),
                                 tuple_of(view.strides)};
    const bool quantised = name_of(tensor.dtype).starts_with('q');
    if (quantised && leaf["quantizer"].is_null()) {
      fail("tensor {} is {}, and its scales cannot be carried over\n  hint: keep the whole structure, or --drop it",
           quote(tensor.name), name_of(tensor.dtype));
    }
    if (quantised) arguments.push_back(leaf["quantizer"]);
    arguments.insert(arguments.end(), {leaf["requires_grad"].truthy(), no_hooks()});
    if (storage_class(tensor.dtype))
      return call("torch._utils", quantised ? "_rebuild_qtensor" : "_rebuild_tensor_v2", arguments);
    arguments.push_back(Value::class_named("torch", is_in_pairs ? kFloat4Pairs : name_of(tensor.dtype)));
    return call("torch._utils", "_rebuild_tensor_v3", arguments);
  }

  Value storage_of(const Tensor& tensor) {
    const auto [key, added] = keys_.emplace(std::pair(tensor.source.get(), tensor.dtype), sources.size());
    if (added) sources.push_back(tensor.source);
    const auto typed = storage_class(tensor.dtype);
    return persistent_id(Value::tuple(
        {"storage", typed ? Value::class_named("torch", *typed) : Value::class_named("torch.storage", "UntypedStorage"),
         std::to_string(key->second), "cpu", tensor.source->size() / (typed ? size_of(tensor.dtype) : 1)}));
  }

  std::unordered_map<std::string_view, const Tensor*> tensors_;
  std::unordered_map<std::string_view, const Tensor*> by_stored_name_;
  std::map<std::pair<const Source*, DType>, std::size_t> keys_;
};

void check_fits_script(const Checkpoint& checkpoint, const ScriptOrigin& script) {
  const auto tensors = checkpoint.by_name();
  for (const std::string& name : script.tensors) {
    if (!tensors.contains(name))
      fail("the TorchScript code needs tensor {}\n  hint: --model-only writes the weights alone", quote(name));
  }
}

/// Adds `NAME.pkl`, and its storages under `NAME/`.
void add_pickle(ZipWriter& zip, std::string_view name, const Value& tree, const Checkpoint& checkpoint) {
  Storages storages(checkpoint);
  const auto same_tensor = [&](const Value& a, const Value& b) {
    return storages.tensor_of(a).source == storages.tensor_of(b).source;
  };
  zip.add(text("archive/{}.pkl", name),
          write_pickle(tree, [&](const Value& leaf) { return storages.pickled(leaf); }, same_tensor));
  for (std::size_t key = 0; key < storages.sources.size(); ++key)
    zip.add(text("archive/{}/{}", name, key), storages.sources[key]);
}

/// A frozen module's tree as its archive has it: the module, and the tuple of its constants.
std::pair<Value, Value> split_off_constants(const Value& tree) {
  const Value attributes = Value::map();
  const Value constants = Value::tuple();
  for (const auto& [key, child] : tree.instance()->state.entries())
    key.str_or("").starts_with(kConstantPrefix) ? constants.push_back(child) : attributes.add(key, child);
  const Value module = tree.shallow_copy();
  module.node().instance->state = attributes;
  return {module, constants};
}

}  // namespace

Layout zip_of(const Value& value, const Checkpoint& checkpoint) {
  ZipWriter zip;
  add_pickle(zip, "data", value, checkpoint);
  zip.add("archive/byteorder", std::string("little"));
  zip.add("archive/version", std::string("3\n"));
  return zip.finish();
}

OutputPlan write_zip(const Checkpoint& checkpoint, const Target& target) {
  const auto* script = checkpoint.tree.is_null() ? nullptr : checkpoint.origin_as<ScriptOrigin>();
  if (script) check_fits_script(checkpoint, *script);
  ZipWriter zip;
  const auto add = [&](std::string_view name, const auto& content) { zip.add(text("archive/{}", name), content); };
  if (script && script->lists_constants && checkpoint.tree.instance()) {
    const auto [module, constants] = split_off_constants(checkpoint.tree);
    add_pickle(zip, "data", module, checkpoint);
    add_pickle(zip, "constants", constants, checkpoint);
  } else {
    add_pickle(zip, "data", checkpoint.structure(), checkpoint);
  }
  // There is no ".format_version": with one, torch.load(mmap=True) may compute offsets from what its own writer would
  // have done, rather than read them.
  add("byteorder", std::string("little"));
  if (script) {
    for (const auto& [name, content] : script->members) add(name, content);
  } else {
    add("version", std::string("3\n"));
  }
  if (!checkpoint.metadata.empty()) add(kMetadataMember, metadata_to_json(checkpoint));
  OutputPlan plan;
  plan.add(target.path, zip.finish());
  return plan;
}

}  // namespace tensorkeep::torch
