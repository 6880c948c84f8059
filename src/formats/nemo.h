#pragma once

#include "containers/tar.h"
#include "formats/format.h"

namespace tensorkeep {

/// NeMo's archive of a model: its weights, its configuration, and files such as its tokenizer.
Format nemo_format();

struct NemoOrigin final : Origin {
  /// All but the weights.
  std::vector<TarMember> members;
  /// The weights that the model loads.
  std::vector<std::string> weights;

  std::string summary() const override { return "the model's configuration and tokenizer"; }
  std::string difference_from(const Origin& other) const override;

  /// Its model_config.yaml.
  Value configuration() const;
  /// The text of each class but the blank. Empty if it lists none.
  std::vector<std::string> labels() const;
};

}  // namespace tensorkeep
