#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// One layer's update: scale × up × down.
struct LoraLayer {
  /// The same in every save of the adapter, however its factors are spelled.
  std::string key;
  /// The model of a pipeline that it is for: "unet". Else empty.
  std::string component;
  /// What that model calls the layer: "model.layers.0.self_attn.q_proj".
  std::string module;
  /// What the configuration calls it. Renaming leaves this alone.
  std::string configured_as;
  /// Which of a live model's adapters it belongs to: "default". Empty in an adapter's own file.
  std::string adapter_name;

  /// The names of its tensors. Down is [rank, in...], and up is [out, rank, 1...]. The last three may be empty.
  std::string down;
  std::string up;
  std::string bias;
  std::string magnitude;
  std::string alpha;

  bool is_embedding = false;
  std::int64_t rank = 0;
  /// What the training's alpha is divided by. It is lower than `rank` in an average that has no configuration.
  std::int64_t trained_rank = 0;
  /// Nothing if no file says.
  std::optional<double> scale;
};

/// A tensor of an adapter that takes the place of the base's.
struct ReplacedWeight {
  std::string tensor;
  std::string component;
  /// What the base calls it, after this many characters that lead to the adapted model, such as "backbone.".
  std::string name;
  std::size_t outer_length = 0;
  /// A copy of its module was trained. So the base need not have it, and what is tied to the base's does not follow.
  bool is_copy = false;
  /// Its save says that it was not trained. So where the base has it in the same shape, the base's stays.
  bool is_frozen = false;
  /// Its save says that the base's files lacked it.
  bool is_new = false;
  /// If there are any, it holds only these rows.
  std::vector<std::int64_t> rows;
};

/// What a checkpoint holds of an adapter, alone or inside a whole model.
struct Adapter {
  enum class Scales : std::uint8_t {
    kUnknown,
    kConfigured,  ///< By `config`.
    kInTensors,   ///< Each layer has its alpha.
    kOfPipeline,  ///< 1, unless the file's metadata says otherwise.
  };

  std::vector<LoraLayer> layers;
  /// All of the model's other tensors.
  std::vector<ReplacedWeight> replacements;
  /// Whether those are a whole model, as in a live model's state.
  bool holds_base = false;
  /// How it names its factors: "lora_A", "lora_down".
  std::string spelling;
  Scales scales = Scales::kUnknown;
  /// Whether some layer's scale comes from the user.
  bool takes_given_alpha = false;
  /// PEFT's configuration, or null.
  Value config;
  /// What its training changed in the base's "config.json". Null if its save does not say.
  Value base_settings;

  /// Set for what is not plain LoRA or DoRA: "OFT", "LoRA with layer_replication".
  std::string other_kind;
  /// Whether the mean of that kind's tensors is the mean of its updates.
  bool is_linear = false;
  /// Set if its loader first changes the base, depending on the rank: "pissa".
  std::string start_that_changes_base;
  /// The tensors of `layers`, and those that show `other_kind`.
  std::vector<std::string> own_tensors;

  bool is_present() const { return !layers.empty() || !other_kind.empty(); }
};

}  // namespace tensorkeep
