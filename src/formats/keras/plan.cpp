#include "containers/json.h"
#include "formats/keras/keras.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::keras {
namespace {

Hdf5Array listing_of(const std::string& attribute, const Value& map) {
  std::vector<std::string> keys;
  for (const auto& entry : map.entries()) keys.push_back(entry.first.str());
  return Hdf5Array::of_strings(attribute, std::move(keys));
}

/// Null if there is none.
Value plan_of(const Checkpoint& step) {
  const auto recorded = step.metadata.find(kPlanKey);
  return recorded == step.metadata.end() ? Value() : parse_json(recorded->second);
}

Filing filing_of(const Value& plan) {
  return plan.at("version").str().starts_with("2.") ? Filing::kByName : Filing::kByPosition;
}

}  // namespace

std::string ending_for(const Checkpoint& step) {
  const Value plan = plan_of(step);
  if (plan.is_null()) return "";
  if (filing_of(plan) == Filing::kByName) return ".h5";
  return plan["config"].is_null() ? ".weights.h5" : ".keras";
}

Checkpoint as_model(Checkpoint variables) {
  const Value plan = plan_of(variables);
  if (plan.is_null()) return variables;
  auto origin = std::make_shared<KerasOrigin>();
  origin->config = plan.at("config");
  origin->config_belongs = true;
  origin->version = plan.at("version").str();
  origin->filing = filing_of(plan);
  origin->nodes.emplace_back();
  if (origin->filing == Filing::kByName) {
    origin->nodes[0].set(listing_of("layer_names", plan.at("groups")));
    origin->nodes[0].set(Hdf5Array::of_string("keras_version", origin->version));
    origin->nodes[0].set(Hdf5Array::of_string("backend", "tensorflow"));
  }
  Checkpoint model{.format = "keras", .path = variables.path, .files = variables.files, .metadata = variables.metadata};
  model.description = "Keras model";
  model.step = variables.step;
  model.metadata.erase(kPlanKey);
  std::unordered_map<std::string_view, const Tensor*> saved;
  for (const Tensor& tensor : variables.tensors) {
    // Whoever has renamed a variable wants it under that name.
    if (tensor.stored_name.ends_with(tensor.name)) saved.emplace(tensor.stored_name, &tensor);
  }
  for (const auto& [group, members] : plan.at("groups").entries()) {
    origin->nodes.push_back({.path = group.str()});
    if (origin->filing == Filing::kByName) origin->nodes.back().set(listing_of("weight_names", members));
    for (const auto& [member, variable] : members.entries()) {
      const auto found = saved.find(variable.str());
      if (found == saved.end()) return variables;
      const std::string path = text("{}/{}", group.str(), member.str());
      const Tensor& value = *found->second;
      model.tensors.push_back(
          {.name = path, .dtype = value.dtype, .shape = value.shape, .source = value.source, .stored_name = path});
      origin->nodes.push_back({.path = path, .dataset = Hdf5Array{.dtype = value.dtype, .shape = value.shape}});
    }
  }
  model.origin = std::move(origin);
  return model;
}

}  // namespace tensorkeep::keras
