#pragma once

#include "formats/format.h"
#include "formats/keras/layers.h"

namespace tensorkeep {

/// TF.js layers models, graph models and bare weight manifests.
Format tfjs_format();

namespace tfjs {

/// All of a model.json but its weights.
struct ModelOrigin final : Origin {
  Value model;

  std::string summary() const override { return "the TF.js topology"; }
};

/// Whether a manifest's entry is optimizer state, as `includeOptimizer` saves it.
inline bool is_of_optimizer(const Value& weight) { return weight["group"] == Value("optimizer"); }

struct LayersModel {
  Value topology;
  /// Named as TF.js will look for them.
  std::vector<Tensor> weights;
  /// A function that the file only names was taken for DeepSpeech's.
  bool has_clipped_relu = false;
};

/// Translates a Keras 2 or 3 model. Throws Error, naming the layer, where TF.js would compute something else.
LayersModel layers_model_from_keras(const Checkpoint& model);

/// Whether it is one of the operations with which Keras 3 spells out a mask. TF.js does without them.
bool computes_mask(const keras::Layer& layer);

/// Throws Error for a layer that TF.js has, but computes differently on what it is given here.
void check_layer_inputs(const keras::KerasOrigin& model);

OutputPlan write(const Checkpoint& checkpoint, const Target& target);

}  // namespace tfjs
}  // namespace tensorkeep
