#include "conventions/roles.h"

#include <array>
#include <unordered_set>

#include "core/pattern.h"
#include "core/tree.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

bool is_module(const Value& value) {
  return value.is(Kind::kObject) &&
         (value["_parameters"].is(Kind::kMap) || value.class_name().starts_with("__torch__."));
}

/// An object of a C++ class, such as a quantised layer's packed weights.
bool is_script_object(const Value& value) { return value.class_name() == "torch.ScriptObject"; }

bool is_optimizer(const Value& value) { return !value["param_groups"].is_null() && !value["state"].is_null(); }

/// A flat map of tensors, named as a model names them.
bool is_state_dict(const Value& value) {
  if (!value.is(Kind::kMap)) return false;
  std::size_t tensors = 0;
  bool named_like_weights = value.class_name() == "collections.OrderedDict";
  for (const auto& [key, child] : value.entries()) {
    const std::string name = key.str_or("");
    if (name.empty() || ((child.is(Kind::kMap) || is_module(child)) && !contains(name, ".") && name != "_extra_state"))
      return false;
    if (!child.is(Kind::kTensor) && !child.class_name().starts_with("torch.")) continue;
    ++tensors;
    named_like_weights = named_like_weights || contains(name, ".") || name == "weight" || name == "bias";
  }
  return named_like_weights && 2 * tensors >= value.entries().size() && tensors > 0;
}

/// Whether a state dict's own names overrule that of its place: an "up_scaler" is no gradient scaler.
bool has_weights_by_name(const Value& value, const std::string& path) {
  return is_state_dict(value) && std::ranges::any_of(value.entries(), [&](const Value::Entry& entry) {
           return role_from_name(text("{}/{}", path, entry.first.str())) == Role::kModel;
         });
}

/// "opt" also stands for "optical" and "optimised", so in such a name it is only a hint.
bool hints_at_optimizer(std::string_view path) {
  static const Pattern kHint(R"((\w*_)?(?i:opt)s?(_\w*)?$)");
  return kHint.match(path).has_value();
}

class TreeRoles {
 public:
  explicit TreeRoles(Checkpoint& checkpoint) : checkpoint_(checkpoint) {
    for (Tensor& tensor : checkpoint.tensors) tensors_.emplace(tensor.name, &tensor);
  }

  void assign() {
    visit(checkpoint_.tree,
          [&](const Value& value, const std::string& path) { return value.has_node() && !claim(value, path); });
    apply_stated_roles();
    const auto in_set = [](const Tensor& t) { return !t.name_in_set.empty(); };
    if (std::ranges::none_of(checkpoint_.tensors, in_set)) return;
    set_numpy_apart();
    const bool has_main =
        std::ranges::any_of(checkpoint_.tensors, [](const Tensor& t) { return is_main_weight_set(t.weight_set); });
    if (has_main)
      visit(checkpoint_.tree, [&](const Value& value, const std::string& path) { return !claim_sibling(value, path); });
    const auto trained = loose_parameters();
    for (Tensor& tensor : checkpoint_.tensors) {
      if (is_loose(tensor) && (has_main || tensor.shape.empty()) && !is_optimized_parameter(tensor.name) &&
          !trained.contains(&tensor)) {
        tensor.role = Role::kOther;
      }
    }
  }

 private:
  static bool is_loose(const Tensor& tensor) { return tensor.role == Role::kModel && tensor.name_in_set.empty(); }

  /// What the writer knew beats what the names suggest: a module under the key "metrics" is a model.
  void apply_stated_roles() {
    if (checkpoint_.stated_roles.empty()) return;
    visit(checkpoint_.tree, [&](const Value& value, const std::string& path) {
      const auto stated = checkpoint_.stated_roles.find(path);
      if (stated == checkpoint_.stated_roles.end()) return true;
      for_each_tensor(value, [&](Tensor& tensor, const std::string& name) {
        // A module's own state_dict() may add its optimizer's.
        if (stated->second == Role::kModel && tensor.role == Role::kOptimizer && contains(name, "/state/")) return;
        if (stated->second != Role::kModel) {
          tensor.weight_set.clear();
          tensor.name_in_set.clear();
        } else if (tensor.name_in_set.empty()) {
          add_to_set(tensor, path, name);
        }
        tensor.role = stated->second;
        tensor.role_evidence = Evidence::kStated;
      });
      return false;
    });
  }

  /// The nn.Parameters that are no set's weights, such as class centres or a temperature trained beside the model.
  std::unordered_set<const Tensor*> loose_parameters() {
    std::unordered_set<const Source*> in_sets;
    for (const Tensor& tensor : checkpoint_.tensors) {
      if (!tensor.name_in_set.empty()) in_sets.insert(tensor.source.get());
    }
    std::unordered_set<const Tensor*> found;
    visit(checkpoint_.tree, [&](const Value& value, const std::string&) {
      if (!value.is(Kind::kTensor) || value["parameter"].is_null()) return true;
      const auto tensor = tensors_.find(value.str());
      if (tensor != tensors_.end() && !in_sets.contains(tensor->second->source.get())) found.insert(tensor->second);
      return true;
    });
    return found;
  }

  /// Returns whether all tensors below `value` have been dealt with.
  bool claim(const Value& value, const std::string& path) {
    if (is_optimizer(value)) {
      for_each_tensor(value, [](Tensor& tensor, const std::string&) {
        // An optimizer object also holds the parameters themselves, under other names.
        tensor.role = Role::kOptimizer;
      });
    } else if (!path.empty() && role_from_name(path + "/") != Role::kModel && !has_weights_by_name(value, path)) {
      return true;
    } else if (is_module(value)) {
      for_each_tensor(value, [](Tensor& tensor, const std::string&) { tensor.role = Role::kOther; });
      claim_module(value, path, "");
    } else if (is_state_dict(value) || (is_main_weight_set(path) && !wraps_one_set(value))) {
      for_each_tensor(value, [&](Tensor& tensor, const std::string& name) {
        add_to_set(tensor, path, name.empty() ? path : name);
      });
    } else if (value.is_sequence() && path.ends_with("shadow_params")) {
      for_each_tensor(value, [&](Tensor& tensor, const std::string& name) { add_to_set(tensor, path, name); });
    } else if (value.is_sequence() && (path.ends_with("collected_params") || path.ends_with("temp_stored_params"))) {
      // Where torch_ema and diffusers put the model's own weights while it runs with the average.
      for_each_tensor(value, [](Tensor& tensor, const std::string&) { tensor.role = Role::kOther; });
    } else if (hints_at_optimizer(path) && !value.is(Kind::kTensor)) {
      for_each_tensor(value, [](Tensor& tensor, const std::string&) { tensor.role = Role::kOptimizer; });
    } else {
      return false;
    }
    return true;
  }

  /// Beside weights that are a framework's own tensors, NumPy arrays are records, such as a history of losses.
  void set_numpy_apart() {
    std::unordered_set<std::string_view> arrays;
    visit(checkpoint_.tree, [&](const Value& value, const std::string&) {
      if (value.is(Kind::kTensor) && !value["numpy"].is_null()) arrays.insert(value.str());
      return true;
    });
    const auto native_weight = [&](const Tensor& t) { return !t.name_in_set.empty() && !arrays.contains(t.name); };
    if (std::ranges::none_of(checkpoint_.tensors, native_weight)) return;
    for (Tensor& tensor : checkpoint_.tensors) {
      if (is_loose(tensor) && arrays.contains(tensor.name)) tensor.role = Role::kOther;
    }
  }

  /// Makes sets of the weights that lie beside the main set without being named as a state dict's are. Returns whether
  /// there is no need to look below `value`.
  bool claim_sibling(const Value& value, const std::string& path) {
    static const Pattern kRecords(R"((^|[/_])(history|losses|logs?)$)");
    if ((!value.is(Kind::kMap) && !value.is_sequence()) || kRecords.search(path)) return true;
    static const Pattern kShadow(R"((^|/)(\w+_)?ema(_\w+)?$)");
    const bool is_shadow = value.is_sequence() && kShadow.search(path);
    if (!is_shadow && (path.empty() || !holds_only_weights(value))) return false;
    for_each_tensor(value, [&](Tensor& tensor, const std::string& name) {
      if (is_loose(tensor)) add_to_set(tensor, path, name);
    });
    return true;
  }

  /// Whether this is a map, or nested maps, of nothing but unclaimed float tensors that are not scalars.
  bool holds_only_weights(const Value& value) const {
    if (!value.is(Kind::kMap)) return false;
    return std::ranges::all_of(value.entries(), [&](const Value::Entry& entry) {
      if (!entry.second.is(Kind::kTensor)) return holds_only_weights(entry.second);
      const auto found = tensors_.find(entry.second.str());
      return found != tensors_.end() && is_loose(*found->second) && is_float(found->second->dtype) &&
             !found->second->shape.empty();
    });
  }

  static bool wraps_one_set(const Value& value) {
    return std::ranges::any_of(value.entries(), [](const Value::Entry& entry) {
      return is_optimizer(entry.second) || (is_main_weight_set(entry.first.str_or("")) && is_state_dict(entry.second));
    });
  }

  /// Puts in `set` what `module.state_dict()` would hold.
  void claim_module(const Value& module, const std::string& set, const std::string& prefix) {
    if (!module.instance()) return;
    const Value& state = module.instance()->state;
    if (!state.is(Kind::kMap)) {
      // Its own __getstate__ chose what to save, and there is no telling weights from the rest.
      for_each_tensor(module,
                      [&](Tensor& tensor, const std::string& below) { add_to_set(tensor, set, prefix + below); });
      return;
    }
    const Value& transient = module["_non_persistent_buffers_set"];
    const auto take = [&](const Value& members) {
      if (!members.is(Kind::kMap)) return;
      for (const auto& [key, child] : members.entries()) {
        if (transient.instance() && !transient.instance()->arguments.items().empty() &&
            std::ranges::count(transient.instance()->arguments.item(0).items(), key) > 0) {
          continue;
        }
        const std::string name = prefix + key.str_or("");
        if (is_module(child)) {
          claim_module(child, set, name + ".");
        } else {
          for_each_tensor(child, [&](Tensor& tensor, const std::string& below) {
            add_to_set(tensor, set, below.empty() ? name : text("{}/{}", name, below));
          });
        }
      }
    };
    if (module["_parameters"].is_null()) take(state);
    for (const auto& [key, child] : state.entries()) {
      if (is_script_object(child)) claim_module(child, set, prefix + key.str_or("") + ".");
    }
    for (const char* members : {"_parameters", "_buffers", "_modules"}) take(module[members]);
  }

  static void add_to_set(Tensor& tensor, const std::string& set, const std::string& name) {
    // Inside a model, only an unmistakable optimizer slot is not a weight. Paths as keys of the root are no state
    // dict's: they come from another framework, and keep their meaning.
    const bool foreign = set.empty() && name.find_first_of("./") != std::string::npos;
    const Role role = role_from_name(set.empty() ? name : "model/" + name);
    tensor.role = role == Role::kOther && !foreign ? Role::kModel : role;
    tensor.weight_set = set;
    tensor.name_in_set = name;
  }

  template <class Action>
  void for_each_tensor(const Value& value, const Action& action) {
    visit(value, [&](const Value& child, const std::string& path) {
      if (!child.is(Kind::kTensor)) return true;
      if (const auto found = tensors_.find(child.str()); found != tensors_.end()) action(*found->second, path);
      return true;
    });
  }

  Checkpoint& checkpoint_;
  std::unordered_map<std::string_view, Tensor*> tensors_;
};

std::optional<std::int64_t> recorded_step(const Value& tree) {
  const Value& history = tree["optimizer_history"];
  const Value& holder = history.is(Kind::kList) && !history.items().empty() ? history.items().back() : tree;
  for (const char* key :
       {"global_step", "num_updates", "batch_idx_train", "step", "iteration", "iter", "iter_num", "epoch"}) {
    if (const Value& step = holder[key].plain(); step.is(Kind::kInt)) return step.integer();
  }
  return std::nullopt;
}

}  // namespace

bool is_loaded_whole(const Checkpoint& checkpoint, std::string_view file_name) {
  return file_name.ends_with(".ckpt") && !checkpoint.tree["pytorch-lightning_version"].is_null();
}

bool is_main_weight_set(std::string_view path) {
  constexpr std::array kNames = {"state_dict", "model", "model_state_dict", "model_state", "module", "net", "network"};
  return std::ranges::all_of(split(path, '/'),
                             [&](std::string_view key) { return std::ranges::count(kNames, key) > 0; });
}

void assign_roles(Checkpoint& checkpoint) {
  std::vector<std::pair<Tensor*, Role>> stated;
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.role_evidence == Evidence::kStated) stated.emplace_back(&tensor, tensor.role);
    tensor.role = role_from_name(tensor.name);
  }
  if (!checkpoint.tree.is_null()) {
    TreeRoles(checkpoint).assign();
    if (!checkpoint.step) checkpoint.step = recorded_step(checkpoint.tree);
  }
  for (const auto& [tensor, role] : stated) tensor->role = role;
  // The parts follow from the roles.
  checkpoint.parts.reset();
}

}  // namespace tensorkeep
