#include "tensorkeep/formats/roles.h"

#include "tensorkeep/core/pattern.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/core/tree.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

bool is_module(const Value& value) {
  return value.is(Kind::kObject) &&
         (value["_parameters"].is(Kind::kMap) || value.class_name().starts_with("__torch__."));
}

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

class TreeRoles {
 public:
  explicit TreeRoles(Checkpoint& checkpoint) : checkpoint_(checkpoint) {
    for (Tensor& tensor : checkpoint.tensors) tensors_.emplace(tensor.name, &tensor);
  }

  void assign() {
    visit(checkpoint_.tree,
          [&](const Value& value, const std::string& path) { return value.has_node() && !claim(value, path); });
    const auto in_set = [](const Tensor& t) { return !t.name_in_set.empty(); };
    const bool has_sets = std::ranges::any_of(checkpoint_.tensors, in_set);
    const bool has_main =
        std::ranges::any_of(checkpoint_.tensors, [](const Tensor& t) { return is_main_weight_set(t.weight_set); });
    for (Tensor& tensor : checkpoint_.tensors) {
      const bool beside_weights = has_main || (has_sets && tensor.shape.empty());
      if (tensor.role == Role::kModel && !in_set(tensor) && beside_weights) tensor.role = Role::kOther;
    }
  }

 private:
  /// Returns whether all tensors below `value` have been dealt with.
  bool claim(const Value& value, const std::string& path) {
    if (is_optimizer(value)) {
      for_each_tensor(value, [](Tensor& tensor, const std::string&) {
        // An optimizer object also holds the parameters themselves, under other names.
        tensor.role = Role::kOptimizer;
      });
    } else if (!path.empty() && role_from_name(path + "/") != Role::kModel) {
      return true;
    } else if (is_module(value)) {
      for_each_tensor(value, [](Tensor& tensor, const std::string&) { tensor.role = Role::kOther; });
      claim_module(value, path, "");
    } else if (is_state_dict(value) || (is_main_weight_set(path) && !wraps_one_set(value))) {
      for_each_tensor(
          value, [&](Tensor& tensor, const std::string& name) { enrol(tensor, path, name.empty() ? path : name); });
    } else {
      return false;
    }
    return true;
  }

  static bool wraps_one_set(const Value& value) {
    return std::ranges::any_of(value.entries(), [](const Value::Entry& entry) {
      return is_optimizer(entry.second) || (is_main_weight_set(entry.first.str_or("")) && is_state_dict(entry.second));
    });
  }

  /// Enrols what `module.state_dict()` would hold.
  void claim_module(const Value& module, const std::string& set, const std::string& prefix) {
    if (!module.instance()) return;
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
            enrol(tensor, set, below.empty() ? name : name + "/" + below);
          });
        }
      }
    };
    if (module["_parameters"].is_null()) take(module.instance()->state);
    for (const char* members : {"_parameters", "_buffers", "_modules"}) take(module[members]);
  }

  static void enrol(Tensor& tensor, const std::string& set, const std::string& name) {
    // Inside a model, only an unmistakable optimizer slot is not a weight.
    tensor.role = role_from_name(set.empty() ? name : "model/" + name);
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

Role role_from_name(std::string_view name) {
  static const Pattern kOptimizer(
      R"((?x) ^(\w*_)?(?i:optim|optimizer|optimiser|opt)s?(_\w*|\d*)/
            | ^state/\d+/(exp_\w+|momentum_buffer|step|square_avg|sum)$ | /state/[^/]+/(exp_avg\w*|momentum_buffer)$
            | /\.OPTIMIZER_SLOT/ | (^|/)(opt_state|param_groups)/
            | /(Adam|AdamW|Nadam|Adamax|RMSProp|Momentum|Adagrad|Adadelta|Ftrl|Adafactor\w*|LAMB|adam_[mv])(_\d+)?(:0)?$
            | (^|/)beta[12]_power(_\d+)?$)");
  static const Pattern kOther(
      R"((?x) ^(\w*_)?(schedulers?|scaler|rng|rng_states?|random_states?|callbacks|loops|metrics|hyper_parameters)(_state\w*)?[/\\]
            | ^(global_step|step|save_counter|rng|rng_state|_CHECKPOINTABLE_OBJECT_GRAPH)($|/\.ATTRIBUTES/) | /global_step$)");
  if (!contains(name, "/") && contains(name, ".")) return Role::kModel;
  if (kOptimizer.search(name)) return Role::kOptimizer;
  return kOther.search(name) ? Role::kOther : Role::kModel;
}

void assign_roles(Checkpoint& checkpoint) {
  for (Tensor& tensor : checkpoint.tensors) tensor.role = role_from_name(tensor.name);
  if (checkpoint.tree.is_null()) return;
  TreeRoles(checkpoint).assign();
  if (!checkpoint.step) checkpoint.step = recorded_step(checkpoint.tree);
}

}  // namespace tensorkeep
