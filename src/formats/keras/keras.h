#pragma once

#include "containers/hdf5.h"
#include "formats/format.h"

namespace tensorkeep {

/// Keras 1, 2 and 3 models and weights, and any other HDF5 file. Written only from itself.
Format keras_format();

namespace keras {

/// How weights are filed.
enum class Filing : std::uint8_t {
  kByName,      ///< Keras 1 and 2, and ".h5" from Keras 3: a group per layer, listed in "layer_names".
  kByPosition,  ///< ".keras" and ".weights.h5": "layers/dense_1/vars/0".
  kNone,        ///< Not a Keras file.
};

struct KerasOrigin final : Origin {
  std::vector<Hdf5Node> nodes;
  /// The group that lists the layers: "model_weights" in a whole model, else the root.
  std::string weights_root;
  Filing filing = Filing::kNone;
  /// The architecture, or null.
  Value config;
  /// False if the architecture was only found beside the weights file that was opened.
  bool config_belongs = false;
  /// The "config.json" that lies beside the weights of an unzipped archive, as it was read. Else null.
  Value unzipped_config;
  std::string version;
  /// Of a ".keras" archive: all but the configuration and the weights.
  std::vector<std::pair<std::string, SourcePtr>> other_members;

  std::string summary() const override { return config_belongs ? "the Keras architecture" : ""; }
  Value describe() const override;

  const Hdf5Node* find(std::string_view path) const;
  /// A list attribute, which Keras splits when it is long.
  std::vector<std::string> names_in(std::string_view group, const std::string& attribute) const;
};

inline constexpr std::string_view kMetadataAttribute = "tensorkeep";

/// The role that its place in the file gives a dataset.
Role role_of(const Hdf5Node& dataset);

/// Throws Error, saying what `purpose` needs, unless the checkpoint is a Keras model with its architecture.
const KerasOrigin& require_model(const Checkpoint& checkpoint, std::string_view purpose);

/// Gives weights the architecture in a JSON file, or in a whole model. Throws MismatchError if they do not belong
/// together.
Checkpoint with_architecture(Checkpoint weights, FileSystem& fs, const std::string& json_path);

/// The model from its inputs to a layer's output. With no layer, to where its CTC loss head begins.
Checkpoint cut(const Checkpoint& model, const std::optional<std::string>& last_layer, const Observer& observer);

/// Under this key of a step's metadata, the Keras callback says how Keras would file the model. It is JSON: `config`,
/// `version`, and `groups`, which maps each HDF5 group to its datasets, and those to the step's tensors. For Keras 2
/// a group is a layer.
inline constexpr const char* kPlanKey = "tensorkeep.keras";

/// The Keras model that a step's variables make up. They are returned as they are if they have no plan, or if any of
/// the model's weights was dropped or renamed.
Checkpoint as_model(Checkpoint variables);
/// The ending of the file that the Keras which saved this step would load. Empty if it has no plan.
std::string ending_for(const Checkpoint& step);

OutputPlan write(const Checkpoint& checkpoint, const Target& target);

}  // namespace keras
}  // namespace tensorkeep
