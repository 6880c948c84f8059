#include "tensorkeep/core/tensor_facts.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {

std::string_view name_of(Role role) {
  if (role == Role::kModel) return "model";
  return role == Role::kOptimizer ? "optimizer" : "other";
}

Role parse_role(std::string_view name) {
  for (const Role role : {Role::kModel, Role::kOptimizer, Role::kOther}) {
    if (lower(trim(name)) == name_of(role)) return role;
  }
  fail("there is no role {}\n  hint: a role is model, optimizer or other", quote(name));
}

std::string_view name_of(Framework framework) {
  switch (framework) {
    case Framework::kUnknown: return "";
    case Framework::kPyTorch: return "PyTorch";
    case Framework::kTensorFlow: return "TensorFlow";
    case Framework::kFlax: return "Flax";
    case Framework::kOnnx: return "ONNX";
    case Framework::kGgml: return "ggml";
  }
  return "";
}

Framework framework_named(std::string_view name) {
  for (const Framework framework :
       {Framework::kPyTorch, Framework::kTensorFlow, Framework::kFlax, Framework::kOnnx, Framework::kGgml}) {
    if (name == name_of(framework)) return framework;
  }
  return Framework::kUnknown;
}

}  // namespace tensorkeep
