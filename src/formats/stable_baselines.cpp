#include "formats/stable_baselines.h"

#include "containers/json.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/tree.h"
#include "formats/torch/torch.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kStateExtension = ".pth";

struct AgentOrigin final : Origin {
  /// The members that are no states. "data" holds pickled classes, and stays as it is.
  std::vector<std::pair<std::string, SourcePtr>> members;
  std::vector<std::string> tensors;

  std::string summary() const override { return "the agent's settings"; }
};

/// Puts one file of torch.save under `key`.
void add_agent_state(const std::string& key, const Checkpoint& state, Checkpoint& agent) {
  const auto stored = state.by_name();
  const Replacer adopt = [&](const Value& value, const std::string&) -> std::optional<Value> {
    if (value.is(Value::Kind::kBackReference)) fail("it holds a cycle, which no state dict does");
    // Each was pickled alone, so their identities would clash.
    if (value.has_node()) value.node().identity = 0;
    if (!value.is(Value::Kind::kTensor)) return std::nullopt;
    Tensor& tensor = agent.tensors.emplace_back(*stored.at(value.str()));
    static_cast<TensorFacts&>(tensor) = {};
    tensor.name = text("{}/{}", key, value.str());
    tensor.view.reset();
    Value leaf = value.shallow_copy();
    leaf.node().name = tensor.name;
    return leaf;
  };
  agent.tree.add(key, transform(state.tree, adopt));
}

std::optional<Checkpoint> read_agent(const Input& input) {
  const ZipReader* zip = input.zip();
  if (!zip || !zip->find("policy.pth") || !zip->find("data")) return std::nullopt;
  Checkpoint agent{.description = "Stable-Baselines3 agent", .tree = Value::map()};
  auto origin = std::make_shared<AgentOrigin>();
  for (const ZipReader::Member& member : zip->members()) {
    const SourcePtr content = zip->open(member);
    with_context(printable(member.name), [&] {
      if (member.name == "data") {
        const Value step = parse_json(read_all(*content, limits::kDocumentBytes))["num_timesteps"];
        if (step.is(Value::Kind::kInt)) agent.step = step.integer();
      }
      if (member.name.ends_with(kStateExtension) && !contains(member.name, "/")) {
        // A zip is read from its end, which a deflated member makes slow.
        const ZipReader inner(member.is_stored() ? content : memory_source(read_all(*content, limits::kDocumentBytes)));
        add_agent_state(without_suffix(member.name, kStateExtension), torch::read_zip(inner), agent);
      } else {
        origin->members.emplace_back(member.name, content);
      }
    });
  }
  for (const Tensor& tensor : agent.tensors) origin->tensors.push_back(tensor.name);
  agent.origin = origin;
  // SAC's "pytorch_variables" is the temperature of its training.
  agent.stated_roles = {{"policy", Role::kModel}, {"pytorch_variables", Role::kOther}};
  assign_roles(agent);
  return agent;
}

OutputPlan write_agent(const Checkpoint& checkpoint, const Target& target) {
  const auto* origin = checkpoint.origin_as<AgentOrigin>();
  if (!origin) fail("only an agent that Stable-Baselines3 saved can be written as one");
  const auto tensors = checkpoint.by_name();
  for (const std::string& name : origin->tensors) {
    if (!tensors.contains(name))
      fail(
          "Stable-Baselines3 needs its optimizers too, and its own names, such as {}\n  hint: write a .safetensors or "
          ".pt file for the policy alone",
          quote(name));
  }
  ZipWriter zip;
  for (const auto& [name, content] : origin->members) zip.add(name, content);
  for (const auto& [key, state] : checkpoint.tree.entries())
    zip.add(text("{}{}", key.str(), kStateExtension), torch::zip_of(state, checkpoint).as_source());
  OutputPlan plan;
  plan.add(target.path, zip.finish());
  return plan;
}

}  // namespace

Format stable_baselines_format() {
  return {.name = "sb3",
          .extensions = {".zip"},
          .default_file = "model.zip",
          .read = read_agent,
          .write = write_agent,
          .holds = torch::holds,
          .keeps = Keeps::kObjects,
          .framework = Framework::kPyTorch,
          .handles_ties = true,
          .has_common_extension = true};
}

}  // namespace tensorkeep
