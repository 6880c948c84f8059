#include "inference/networks/feeds.h"

#include <cmath>

#include "containers/json.h"
#include "io/paths.h"

namespace tensorkeep {
namespace {

/// Each role, and a name by which the searches know it.
constexpr std::pair<std::string_view, std::string_view> kInputRoles[] = {
    {"input", "input"},   {"length", "length"}, {"mask", "attention_mask"}, {"speaker", "speaker"},
    {"tokens", "tokens"}, {"memory", "memory"}, {"step", "step"},           {"targets", "targets"}};

/// Adds the numbers of nested lists, which must be equally long at each depth.
void flatten_numbers(const Value& value, std::size_t depth, Shape& shape, std::vector<double>& numbers) {
  if (!value.is_sequence()) {
    if (depth != shape.size() || !(value.is_number() || value.is(Value::Kind::kBool)))
      fail("it is not a number, true, false, or equally long lists of those");
    numbers.push_back(value.is_number() ? value.number() : value.truthy() ? 1 : 0);
    return;
  }
  if (depth == shape.size() && numbers.empty()) shape.push_back(std::ssize(value.items()));
  if (depth >= shape.size() || shape[depth] != std::ssize(value.items())) fail("its lists are not equally long");
  for (const Value& item : value.items()) flatten_numbers(item, depth + 1, shape, numbers);
}

/// A value is repeated along the dimensions that come before its own. Those of unknown size follow `other`, an input of
/// the same call.
Tensor tensor_for(const Port& port, const Value& value, const Shape& other) {
  Shape own;
  std::vector<double> numbers;
  flatten_numbers(value, 0, own, numbers);
  Shape shape = port.shape.value_or(own);
  const auto leading = std::ssize(shape) - std::ssize(own);
  for (std::int64_t axis = 0; axis < std::ssize(shape) && leading >= 0; ++axis) {
    if (shape[axis] >= 0) continue;
    if (axis >= leading) {
      shape[axis] = own[axis - leading];
    } else {
      shape[axis] = axis < std::ssize(other) ? other[axis] : 1;
    }
  }
  if (leading < 0 || numbers.empty() || !std::ranges::equal(own, std::span(shape).last(own.size())))
    fail<MismatchError>("it takes {}, and the value is {}", to_string(port.shape.value_or(Shape())), to_string(own));
  const bool are_whole = std::ranges::all_of(numbers, [](double number) { return number == std::floor(number); });
  const DType dtype = port.dtype.value_or(are_whole ? DType::kInt64 : DType::kFloat32);
  if (is_text(dtype) || (!is_float(dtype) && !are_whole)) fail<MismatchError>("it takes {}", name_of(dtype));
  std::vector<float> floats(element_count(shape));
  std::vector<std::int64_t> integers(floats.size());
  for (std::size_t i = 0; i < floats.size(); ++i) {
    floats[i] = static_cast<float>(numbers[i % numbers.size()]);
    integers[i] = std::llround(numbers[i % numbers.size()]);
  }
  Tensor tensor = is_float(dtype) || dtype == DType::kBool ? float_tensor(port.name, shape, std::move(floats))
                                                           : integer_tensor(port.name, shape, std::move(integers));
  return in_memory(std::move(tensor), dtype);
}

class FedModel final : public Model {
 public:
  using Fed = std::vector<std::pair<Port, Feeds::Feed>>;

  FedModel(std::shared_ptr<Model> model, Fed fed) : model_(std::move(model)), fed_(std::move(fed)) {}

  std::vector<Port> inputs() const override {
    std::vector<Port> ports;
    for (Port& port : model_->inputs()) {
      const auto found = std::ranges::find(fed_, port.name, [](const auto& one) { return one.first.name; });
      if (found != fed_.end()) port.name = found->second.new_name;
      if (found == fed_.end() || !port.name.empty()) ports.push_back(std::move(port));
    }
    return ports;
  }

  std::map<std::string, std::string> metadata() const override { return model_->metadata(); }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs) override {
    std::vector<Tensor> all = inputs;
    Shape fullest;
    for (Tensor& input : all) {
      if (input.shape.size() > fullest.size()) fullest = input.shape;
      const auto found = std::ranges::find(fed_, input.name, [](const auto& one) { return one.second.new_name; });
      if (found != fed_.end()) input.name = found->first.name;
    }
    for (const auto& [port, feed] : fed_) {
      if (feed.new_name.empty())
        all.push_back(with_context("--feed " + feed.input, [&] { return tensor_for(port, feed.value, fullest); }));
    }
    return model_->run(all);
  }

 private:
  std::shared_ptr<Model> model_;
  Fed fed_;
};

}  // namespace

Feeds::Feeds(const std::vector<std::pair<std::string, Value>>& given) {
  for (const auto& [input, meaning] : given) {
    if (std::ranges::count(feeds_, input, &Feed::input) > 0) fail("--feed names {} twice", quote(input));
    Feed& feed = feeds_.emplace_back(Feed{.input = input, .value = meaning});
    if (!meaning.is(Value::Kind::kString)) continue;
    const std::string word = lower(trim(meaning.str()));
    std::vector<std::string> roles;
    for (const auto& [role, name] : kInputRoles) {
      roles.emplace_back(role);
      if (role == word) feed.new_name = name;
    }
    try {
      if (feed.new_name.empty()) feed.value = parse_json(word);
    } catch (const Error&) {
      fail(
          "--feed {}: {} is neither a role nor a value\n  hint: give one of {}; or a number, true, false or a list "
          "such as [0.5,1]",
          input, quote(word), join(roles, ", "));
    }
  }
}

std::shared_ptr<Model> Feeds::apply_to(std::shared_ptr<Model> model) {
  FedModel::Fed fed;
  for (const Port& port : feeds_.empty() ? std::vector<Port>() : model->inputs()) {
    inputs_seen_.push_back(port.name);
    for (const Feed& feed : feeds_) {
      const std::string node = without_suffix(feed.input, ":0");
      if (node != without_suffix(port.name, ":0") && node != without_suffix(port.tensor, ":0")) continue;
      used_.insert(feed.input);
      fed.emplace_back(port, feed);
    }
  }
  if (fed.empty()) return model;
  auto result = std::make_shared<FedModel>(std::move(model), std::move(fed));
  std::set<std::string> names;
  for (const Port& port : result->inputs()) {
    if (!names.insert(port.name).second) fail("--feed: two inputs have the role of {}", quote(port.name));
  }
  return result;
}

void Feeds::require_all_used() const {
  for (const Feed& feed : feeds_) {
    if (!used_.contains(feed.input))
      fail<MismatchError>("--feed: the model has no input {}\n  hint: it has {}", quote(feed.input),
                          some_of(inputs_seen_, 12));
  }
}

}  // namespace tensorkeep
