#include "tensorkeep/inference/networks/network.h"

#include "core/numbers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

template <class T>
Tensor owning(const std::string& name, DType dtype, Shape shape, std::vector<T> values) {
  const auto owner = std::make_shared<std::vector<T>>(std::move(values));
  Tensor tensor{.name = name, .dtype = dtype, .source = borrowed_source(std::as_bytes(std::span(*owner)), owner)};
  tensor.shape = std::move(shape);
  return tensor;
}

template <class Named>
std::string names_of(const std::vector<Named>& all) {
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const Named& one : all) names.push_back(one.name);
  return some_of(names, 12);
}

bool is_side_input(const Port& port) {
  return mentions(port.name, {"len", "mask", "speaker", "spk", "sid", "scales", "token_type"});
}

}  // namespace

bool mentions(std::string_view name, Names words) {
  return std::ranges::any_of(words, [plain = lower(name)](std::string_view word) { return contains(plain, word); });
}

Tensor float_tensor(const std::string& name, Shape shape, std::vector<float> values) {
  return owning(name, DType::kFloat32, std::move(shape), std::move(values));
}

Tensor integer_tensor(const std::string& name, Shape shape, std::vector<std::int64_t> values) {
  return owning(name, DType::kInt64, std::move(shape), std::move(values));
}

Tensor id_tensor(const std::string& name, const std::vector<std::vector<int>>& rows, int padding, bool on_the_left) {
  std::int64_t width = 0;
  for (const auto& row : rows) width = std::max<std::int64_t>(width, std::ssize(row));
  std::vector<std::int64_t> ids(rows.size() * width, padding);
  for (std::int64_t i = 0; i < std::ssize(rows); ++i)
    std::ranges::copy(rows[i], ids.begin() + i * width + (on_the_left ? width - std::ssize(rows[i]) : 0));
  return integer_tensor(name, {std::ssize(rows), width}, std::move(ids));
}

Tensor in_memory(Tensor tensor, DType dtype) {
  if (is_text(tensor.dtype) || (tensor.dtype == dtype && (tensor.source->resident() || tensor.count() == 0)))
    return tensor;
  if (dtype == DType::kBool) {
    std::string flags;
    const Tensor numbers = in_memory(tensor, DType::kFloat32);
    for (const float number : floats_of(numbers)) flags += static_cast<char>(number != 0);
    tensor.source = memory_source(std::move(flags));
  } else {
    tensor.source = memory_source(read_all(*converted(tensor.source, tensor.dtype, dtype, quote(tensor.name))));
  }
  tensor.dtype = dtype;
  return tensor;
}

std::span<const float> floats_of(const Tensor& tensor) {
  return {reinterpret_cast<const float*>(tensor.source->resident()), tensor.count()};
}

Matrix matrix_of(const Tensor& tensor) {
  const std::size_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
  Matrix matrix(columns == 0 ? 0 : tensor.count() / columns, columns);
  const Tensor floats = in_memory(tensor, DType::kFloat32);
  std::ranges::copy(floats_of(floats), matrix.values.begin());
  return matrix;
}

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix.columns, matrix.rows);
  for (std::size_t row = 0; row < matrix.rows; ++row) {
    for (std::size_t column = 0; column < matrix.columns; ++column) result[column][row] = matrix[row][column];
  }
  return result;
}

Tensor gathered(const Tensor& tensor, const std::vector<std::size_t>& rows) {
  const std::size_t size = tensor.source->size() / tensor.shape.at(0);
  const auto buffer = std::make_shared<Buffer>(size * rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) tensor.source->read(rows[i] * size, {buffer->data() + i * size, size});
  Tensor result = tensor;
  result.shape[0] = std::ssize(rows);
  result.source = borrowed_source(buffer->first(size * rows.size()), buffer);
  return result;
}

const Tensor* find_output(const std::vector<Tensor>& outputs, Names words) {
  for (const std::string_view word : words) {
    const auto found =
        std::ranges::find_if(outputs, [&](const Tensor& output) { return mentions(output.name, {word}); });
    if (found != outputs.end()) return &*found;
  }
  return nullptr;
}

bool is_attention(const Tensor& output) {
  return output.shape.size() >= 2 && mentions(output.name, {"attention", "align", "attn"}) &&
         !mentions(output.name, {"mask"});
}

std::string Network::stated(const std::string& key) const {
  const auto found = metadata_.find(key);
  return found == metadata_.end() ? "" : found->second;
}

const Port* Network::find(Names words) const {
  const auto found = std::ranges::find_if(ports_, [&](const Port& port) { return mentions(port.name, words); });
  return found == ports_.end() ? nullptr : &*found;
}

const Port& Network::main_port() const {
  if (ports_.size() == 1) return ports_[0];
  if (std::ssize(ports_) - std::ranges::count_if(ports_, is_side_input) != 1)
    fail<MismatchError>(
        "{}: it is not clear what its inputs are: {}\n  hint: there should be one, besides those named as a length, a "
        "mask or a speaker; --feed gives another one of those roles, or a value",
        path_, names_of(ports_));
  return *std::ranges::find_if_not(ports_, is_side_input);
}

std::vector<Tensor> Network::run(const std::vector<Tensor>& inputs) {
  std::vector<Tensor> fitted;
  for (const Port& port : ports_) {
    const auto given = std::ranges::find(inputs, port.name, &Tensor::name);
    if (given == inputs.end())
      fail<MismatchError>("{}: it is not clear what to give its input {}\n  hint: --feed gives it a role or a value",
                          path_, quote(port.name));
    Tensor& input = fitted.emplace_back(in_memory(*given, port.dtype.value_or(given->dtype)));
    if (!port.shape) continue;
    // Dimensions of 1 at the end come and go, as a spectrogram's channel does.
    while (input.shape.size() > port.shape->size() && input.shape.back() == 1) input.shape.pop_back();
    if (input.shape.size() < port.shape->size()) input.shape.resize(port.shape->size(), 1);
    if (!std::ranges::equal(*port.shape, input.shape,
                            [](std::int64_t wanted, std::int64_t size) { return wanted < 0 || wanted == size; }))
      fail<MismatchError>("{}: its input {} takes {}, but would get {}", path_, quote(port.name),
                          to_string(*port.shape), to_string(given->shape));
  }
  std::unique_lock lock(mutex_, std::defer_lock);
  if (takes_turns_) lock.lock();
  return model_->run(fitted);
}

std::vector<Tensor> Network::run_on(Tensor sequence, std::vector<Tensor> more, std::size_t time_axis) {
  const std::int64_t length = sequence.shape.at(time_axis);
  sequence.name = main_port().name;
  more.push_back(std::move(sequence));
  for (const Port& port : ports_) {
    if (mentions(port.name, {"len"})) more.push_back(integer_tensor(port.name, {1}, {length}));
    if (mentions(port.name, {"attention_mask"}))
      more.push_back(integer_tensor(port.name, {1, length}, std::vector<std::int64_t>(length, 1)));
  }
  return run(more);
}

const Tensor& Network::main_output(const std::vector<Tensor>& outputs, Names words) const {
  if (outputs.size() == 1) return outputs[0];
  const auto may_be_main = [&](const Tensor& output) {
    return is_float(output.dtype) && output.shape.size() >= 2 && !mentions(output.name, {"mask", "len"});
  };
  for (const std::string_view word : words) {
    const auto named = std::ranges::find_if(
        outputs, [&](const Tensor& output) { return may_be_main(output) && mentions(output.name, {word}); });
    if (named != outputs.end()) return *named;
  }
  const auto is_candidate = [&](const Tensor& output) {
    return may_be_main(output) && !is_attention(output) && !mentions(output.name, {"ctc", "stop", "gate"});
  };
  if (std::ranges::count_if(outputs, is_candidate) != 1)
    fail<MismatchError>(
        "{}: it is not clear which output is meant: {}\n  hint: name it {}, or choose it with --outputs", path_,
        names_of(outputs), quote(*words.begin()));
  return *std::ranges::find_if(outputs, is_candidate);
}

}  // namespace tensorkeep
