#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"

// What Transformers and diffusers know of a model, and its file does not say: the names that it has in memory, the
// weights that it ties, and the layers that it stores transposed.

namespace tensorkeep {

/// The forms under which a name in memory may meet a name in a file. A file's name may have several; the first of a
/// name in memory is the one to look for. Forms that differ only by a prefix, up to a dot, may meet too.
std::vector<std::string> comparable_forms(const std::string& name);

/// What a training has put before the names that the loader of `config` knows: "net." in "net.model.norm.weight". Empty
/// if nothing shows that there is such a start, or most of the tensors lack it.
std::string foreign_start_of_names(const Checkpoint& model, const Value& config);

/// The names that a layer's weight may have: "attention.weight", or "attention.in_proj_weight".
std::vector<std::string> weight_names_of(const std::string& module);

/// Names that are one tensor once the model is loaded. The first is in the file, and the others may be.
using Tie = std::vector<std::string>;

struct EmbeddingTies {
  /// The input embedding's, and perhaps a bias's that is tied along with it.
  std::vector<Tie> ties;
  /// It ties a head to the embedding, and we do not know what it calls that.
  bool has_unknown_head = false;
  /// Whether the tie can be turned off in its configuration without changing what the model computes.
  bool has_setting = true;
};

/// `config` is the "config.json", or null. With `needs_head`, a model that was saved without a head counts as having
/// one.
EmbeddingTies embedding_ties(const Checkpoint& base, const Value& config, bool needs_head);
bool is_vocabulary_weight(std::string_view name);
/// BART's bias, to which Transformers adds zeros for new tokens.
inline bool is_padded_with_vocabulary(std::string_view name) { return name == "final_logits_bias"; }
/// Whether an adapter's task needs a language model's head.
bool task_has_language_head(const Value& adapter_config);
/// Whether the weight is a language model's head, and the adapter's task is known to have no use for it.
bool is_unused_language_head(std::string_view name, const Value& adapter_config);

/// For square weights, whose shapes cannot tell: those that are stored as [in, out], as GPT-2's are.
class TransposedLayers {
 public:
  TransposedLayers(const Checkpoint& base, const Value& adapter_config);

  bool includes(std::string_view weight) const;

 private:
  /// PEFT's flag is one for the file, and is that of the last layer that was adapted. So the base's word goes first.
  bool flag_;
  std::optional<bool> has_conv1d_;
};

/// What a classifier needs that neither its base nor its adapter has held: "pooler". Empty if there is nothing.
std::string_view lacking_from_classifier(const Value& config, const Checkpoint& merged, const Value& adapter_config);

/// A copy of `config` that fits `merged`: its ties, its vocabulary, and a new head's labels and class.
Value configuration_after_merge(const Value& config, const Checkpoint& base, const Checkpoint& merged,
                                const Value& adapter_config, bool is_untied);

}  // namespace tensorkeep
