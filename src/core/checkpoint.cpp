#include "tensorkeep/core/checkpoint.h"

#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

void Tensor::read_into(ByteSpan out) const {
  if (out.size() != source->size()) fail("tensor {} has {} bytes, not {}", quote(name), source->size(), out.size());
  read_in_parallel({{source, out}}, {});
}

Tensor make_tensor(const std::string& name, DType dtype, Shape shape, ByteView bytes) {
  if (bytes.size() != byte_size(dtype, shape)) {
    fail("tensor {}: {} {} takes {} bytes, not {}", quote(name), name_of(dtype), to_string(shape),
         byte_size(dtype, shape), bytes.size());
  }
  return {
      .name = name, .dtype = dtype, .shape = std::move(shape), .source = borrowed_source(bytes), .stored_name = name};
}

Tensor make_string_tensor(const std::string& name, Shape shape, std::vector<std::string> strings) {
  return {.name = name,
          .dtype = DType::kString,
          .shape = std::move(shape),
          .source = memory_source({}),
          .strings = [strings = std::move(strings)] { return strings; },
          .stored_name = name};
}

const Tensor* Checkpoint::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &Tensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

const Tensor& Checkpoint::at(std::string_view name) const {
  if (const Tensor* tensor = find(name)) return *tensor;
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const Tensor& tensor : tensors) names.push_back(tensor.name);
  const auto near = closest(name, names);
  fail("{}: there is no tensor {}\n  hint: {}", path, quote(name),
       near ? "the closest name is " + quote(*near) : "`tensorkeep ls` lists them");
}

std::unordered_map<std::string_view, const Tensor*> Checkpoint::by_name() const {
  std::unordered_map<std::string_view, const Tensor*> index(tensors.size());
  for (const Tensor& tensor : tensors) index.emplace(tensor.name, &tensor);
  return index;
}

Value Checkpoint::structure() const {
  if (!tree.is_null()) return tree;
  Value flat = Value::map();
  for (const Tensor& tensor : tensors) flat.add(tensor.name, Value::tensor(tensor.name));
  return flat;
}

void Checkpoint::require_no_doubt() const {
  if (doubt.empty()) return;
  fail(
      "{}: {}\n  hint: give `convert` or `average` --like a model with the right shapes, such as the one that the "
      "training started from",
      path, doubt);
}

std::vector<std::size_t> Checkpoint::ties() const {
  std::unordered_map<const Source*, std::size_t> first_user;
  std::vector<std::size_t> result(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::size_t first = first_user.emplace(tensors[i].source.get(), i).first->second;
    const bool tied = tensors[i].source->size() > 0 && tensors[first].dtype == tensors[i].dtype &&
                      tensors[first].shape == tensors[i].shape;
    result[i] = tied ? first : i;
  }
  return result;
}

}  // namespace tensorkeep
