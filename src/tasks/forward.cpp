#include "tensorkeep/tasks/forward.h"

#include <random>

#include "core/numbers.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

std::string describe(const std::vector<Port>& ports) {
  std::vector<std::string> lines;
  lines.reserve(ports.size());
  for (const Port& port : ports)
    lines.emplace_back(trim(text("{} {} {}", quote(port.name), port.dtype ? name_of(*port.dtype) : "",
                                 port.shape ? to_string(*port.shape) : "")));
  return join(lines, ", ");
}

bool is_for(const Tensor& tensor, const Port& port) {
  const std::string name = without_suffix(tensor.name, ":0");
  return name == without_suffix(port.name, ":0") || name == without_suffix(port.tensor, ":0");
}

bool fits_port(const Tensor& tensor, const Port& port) {
  const DType dtype = port.dtype.value_or(tensor.dtype);
  const bool convertible = dtype == tensor.dtype || (can_widen(tensor.dtype) && is_float(dtype)) ||
                           (is_integer(tensor.dtype) && is_integer(dtype) && dtype != DType::kBool);
  return convertible &&
         (!port.shape || std::ranges::equal(*port.shape, tensor.shape, [](std::int64_t wanted, std::int64_t given) {
           return wanted < 0 || wanted == given;
         }));
}

}  // namespace

std::vector<Tensor> fit_inputs(const Checkpoint& given, const std::vector<Port>& ports, bool allow_more) {
  const auto misfit = [&](const std::string& cause) {
    fail<MismatchError>("{}: {}\n  hint: the model takes {}", given.path, cause, describe(ports));
  };
  const bool lone = ports.size() == 1 && given.tensors.size() == 1;
  std::vector<Tensor> inputs;
  for (const Port& port : ports) {
    const auto found =
        std::ranges::find_if(given.tensors, [&](const Tensor& tensor) { return lone || is_for(tensor, port); });
    if (found == given.tensors.end()) misfit(text("there is no array {}", quote(port.name)));
    if (!fits_port(*found, port))
      misfit(text("the array {} is {} {}", quote(found->name), name_of(found->dtype), to_string(found->shape)));
    Tensor& input = inputs.emplace_back(*found);
    input.name = port.name;
    input.dtype = port.dtype.value_or(found->dtype);
    input.source =
        converted(found->source, found->dtype, input.dtype, text("{}: array {}", given.path, quote(found->name)));
  }
  for (const Tensor& tensor : given.tensors) {
    if (!lone && !allow_more && std::ranges::none_of(ports, [&](const Port& port) { return is_for(tensor, port); }))
      misfit(text("the array {} is not an input", quote(tensor.name)));
  }
  return inputs;
}

std::vector<Tensor> random_inputs(const std::vector<Port>& ports) {
  constexpr std::int64_t kUnknownSize = 3;
  std::mt19937 random(0);
  std::vector<Tensor> inputs;
  for (const Port& port : ports) {
    const DType dtype = port.dtype.value_or(DType::kVariant);
    if (!port.shape || !(is_float(dtype) || is_integer(dtype) || dtype == DType::kString)) {
      fail("inputs cannot be made up for {}\n  hint: give some with --check-inputs", describe({port}));
    }
    Tensor& input = inputs.emplace_back(Tensor{.name = port.name, .dtype = dtype, .shape = *port.shape});
    std::ranges::replace_if(input.shape, [](std::int64_t size) { return size < 0; }, kUnknownSize);
    std::string bytes(byte_size(dtype, input.shape), '\0');
    for (std::size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
      const double value = std::normal_distribution()(random);
      is_float(dtype) ? static_cast<void>(narrow(&value, 1, 1, dtype, &writable(bytes)[at]))
                      : static_cast<void>(bytes[at] = static_cast<char>(value > 0));
    }
    input.source = memory_source(std::move(bytes));
    if (dtype == DType::kString) input.strings = [count = input.count()] { return std::vector<std::string>(count); };
  }
  return inputs;
}

Checkpoint forward(Model& model, const std::string& inputs, const std::string& output, const SaveOptions& options,
                   const Context& context) {
  const Checkpoint given = open(inputs, context);
  Checkpoint outputs{
      .path = "the model's outputs", .files = given.files, .tensors = model.run(fit_inputs(given, model.inputs()))};
  outputs.path = save(outputs, output, options, context);
  return outputs;
}

}  // namespace tensorkeep
