#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/evidence.h"

// What a tensor means. It is decided once, when a checkpoint is read, and operations act on it alone.

namespace tensorkeep {

enum class Role : std::uint8_t {
  kModel,
  kOptimizer,
  kOther,  ///< Counters, metrics, random state and the like.
};

std::string_view name_of(Role role);
/// "model", "optimizer" or "other", in any letter case. Throws Error for all else.
Role parse_role(std::string_view name);

/// What a model's tensor is to the model.
enum class TensorKind : std::uint8_t {
  kWeight,       ///< Trained, as far as can be told.
  kBuffer,       ///< Kept but not trained: a running mean, a mask, a table of positions.
  kVariance,     ///< A buffer that is never negative.
  kUnitVector,   ///< A buffer of length 1: spectral normalisation's singular vectors.
  kCounter,      ///< A buffer of one integer: "num_batches_tracked".
  kScale,        ///< A scale, zero point or codebook of a quantised tensor.
  kBookkeeping,  ///< Belongs to a wrapper, and not to the model inside it: "n_averaged".
  kPlaceholder,  ///< A weight of shape [0], whose values lie elsewhere.
};

/// Whose names and weight layouts a checkpoint has.
enum class Framework : std::uint8_t { kUnknown, kPyTorch, kTensorFlow, kFlax, kOnnx, kGgml };

/// "PyTorch". Empty if it is unknown.
std::string_view name_of(Framework framework);
/// The reverse; kUnknown for any other text.
Framework framework_named(std::string_view name);

/// Says that a tensor holds codes, which mean nothing as plain numbers.
struct Quantisation {
  std::string scheme;  ///< "bitsandbytes 4-bit".
  /// The tensors that decode it, by their stored names. Empty if none was found.
  std::vector<std::string> scales;
  Evidence evidence = Evidence::kGuessed;
};

struct TensorFacts {
  Role role = Role::kModel;
  /// A stated role is never guessed again.
  Evidence role_evidence = Evidence::kGuessed;
  TensorKind kind = TensorKind::kWeight;
  Evidence kind_evidence = Evidence::kGuessed;
  /// Its runtime has no kernel for narrower floats, so a cast spares it.
  bool needs_float32 = false;
  /// False in a tensor that was built by hand. Operations then find out all but its role for themselves.
  bool examined = false;

  /// For a model tensor in a container such as "state_dict": the container's path, and its key there.
  std::string weight_set;
  std::string name_in_set;
  /// The model that it belongs to, as `--part` names it. Empty in a file that is one flat model.
  std::string part;
  /// What that model's loader calls it: "fc.weight" for "ema/module.fc.weight". Empty if its own name serves.
  std::string name_in_part;

  /// Null for plain numbers.
  std::shared_ptr<const Quantisation> quantisation;
};

/// One of the models inside a checkpoint.
struct PartFacts {
  std::string name;
  /// The part of which it is a second copy, as a moving average is.
  std::string copy_of;
  bool is_copy = false;
  /// It is the one meant when none is named.
  bool is_default = false;
  /// It is a list of parameters, and it is not certain which is which.
  bool lacks_names = false;
  /// Its framework's loaders take it from among the others, as TensorFlow's do.
  bool loads_in_place = false;
  Reason reason;
};

}  // namespace tensorkeep
