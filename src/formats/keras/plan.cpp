#include "containers/json.h"
#include "formats/keras/keras.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::keras {

std::optional<Checkpoint> assemble_model(const Checkpoint& variables, std::string_view plan_json) {
  const Value plan = parse_json(plan_json);
  auto origin = std::make_shared<KerasOrigin>();
  origin->filing = Filing::kByPosition;
  origin->config = plan.at("config");
  origin->config_belongs = true;
  origin->version = plan.at("version").str();
  origin->nodes.emplace_back();
  Checkpoint model{.format = "keras", .path = variables.path, .files = variables.files, .metadata = variables.metadata};
  std::unordered_map<std::string_view, const Tensor*> saved;
  for (const Tensor& tensor : variables.tensors) {
    // Whoever has renamed a variable wants it under that name.
    if (tensor.stored_name.ends_with(tensor.name)) saved.emplace(tensor.stored_name, &tensor);
  }
  for (const auto& [group, members] : plan.at("groups").entries()) {
    origin->nodes.push_back({.path = group.str()});
    for (const auto& [member, variable] : members.entries()) {
      const auto found = saved.find(variable.str());
      if (found == saved.end()) return std::nullopt;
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
