#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"
#include "tensorkeep/core/tensor_facts.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// Says that a tensor is a window on another one's elements.
struct View {
  std::string base;  ///< That tensor's stored name.
  std::int64_t offset = 0;
  Shape strides;

  bool operator==(const View&) const = default;
};

/// Where a piece lies in a tensor that several ranks hold together.
struct Placement {
  struct Box {
    Shape start;
    Shape shape;
  };

  Shape whole_shape;
  Shape start;
  /// Set if the piece is several boxes, as a strided shard is. It is then flat: their elements follow one another.
  std::vector<Box> boxes;
  /// Set in a box that has been taken out of such a piece, under a name of its own.
  std::string whole_name;
};

struct Tensor : TensorFacts {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
  /// Little-endian, C-order elements; empty for text. Tied tensors have the same Source.
  SourcePtr source;
  /// Reads and verifies the elements of a string or variant tensor.
  std::function<std::vector<std::string>()> strings;

  /// The name in the file, which renaming leaves alone.
  std::string stored_name;
  std::optional<View> view;
  /// Set if this is one rank's piece of a larger tensor. Only a run can save such a one.
  std::optional<Placement> placement;
  /// Part of a sparse, quantised or otherwise encoded tensor, so that maths on it alone would be wrong.
  bool encoded = false;
  /// Whether the file stores a checksum for it.
  bool checksummed = false;

  std::uint64_t count() const { return element_count(shape); }
  const std::string& whole_name() const {
    return placement && !placement->whole_name.empty() ? placement->whole_name : name;
  }

  /// Reads all of the tensor, and verifies it. `out` must have the Source's size.
  void read_into(ByteSpan out) const;

  /// read_into() a new vector. T must have the element's size.
  template <class T>
  std::vector<T> values() const {
    std::vector<T> result(count());
    read_into(std::as_writable_bytes(std::span(result)));
    return result;
  }
};

/// A tensor over memory that must outlive it.
Tensor make_tensor(const std::string& name, DType dtype, Shape shape, ByteView bytes);
Tensor make_string_tensor(const std::string& name, Shape shape, std::vector<std::string> strings);

/// What a file holds besides tensors and a tree: a graph, a configuration. Only its own format looks inside.
class Origin {
 public:
  Origin() = default;
  Origin(const Origin&) = default;
  Origin& operator=(const Origin&) = delete;
  virtual ~Origin() = default;

  /// Completes "left out ...", for when another format is written. Empty if nothing of value would be.
  virtual std::string summary() const = 0;
  /// A map of facts for `info`.
  virtual Value describe() const { return Value::map(); }
  /// The numbers that lie in a graph or in code, and so are not among the checkpoint's tensors. May read files.
  virtual std::vector<Tensor> constants() const { return {}; }
  /// Completes "they differ in ...", if the two models cannot be averaged for what their files say. Else empty.
  virtual std::string difference_from(const Origin& /*other*/) const { return ""; }
};

/// What every format opens into, and every operation takes and returns. Holds no tensor data.
struct Checkpoint {
  std::string format;       ///< As `--to` spells it.
  std::string description;  ///< Which kind of that format: "PyTorch legacy".
  std::string path;
  /// Every file that it is read from.
  std::vector<std::string> files;

  /// In file order. Names are unique.
  std::vector<Tensor> tensors;
  /// The structure, whose tensor leaves name `tensors`. Null where there is none but the list itself.
  Value tree;
  std::map<std::string, std::string> metadata;
  std::optional<std::int64_t> step;
  std::shared_ptr<const Origin> origin;

  /// Things that the reader found odd, but that did not stop it.
  std::vector<std::string> warnings;
  /// Why its tensors may be only parts of the real ones. Until a model's shapes confirm them, it is not written.
  std::string doubt;

  Framework framework = Framework::kUnknown;
  /// What its writer knew of the tree, by path: {"sched", kOther} holds for all below "sched".
  std::map<std::string, Role> stated_roles;
  /// The models in it, if they are known. A flat model is one part with an empty name.
  std::optional<std::vector<PartFacts>> parts;
  /// False where the file does not keep the order of a mapping's keys.
  bool in_saved_order = true;
  /// It is a step of a run that has kept only its model, under `keep_resumable`.
  bool state_was_removed = false;
  /// What its configuration says of quantisation no longer holds.
  bool was_dequantised = false;
  /// Side files that have changed with the tensors, by name. In a folder, they take the place of its save's own.
  std::map<std::string, std::string> side_files;

  /// Takes linear time. Null if there is none.
  const Tensor* find(std::string_view name) const;
  /// Throws Error, with the closest name, if there is none.
  const Tensor& at(std::string_view name) const;
  /// Views `tensors`, so they must not change meanwhile.
  std::unordered_map<std::string_view, const Tensor*> by_name() const;
  /// `tree`, or a map of all tensors.
  Value structure() const;
  /// For each tensor, the index of the first one that it is tied to; its own if there is none.
  std::vector<std::size_t> ties() const;
  /// Throws Error if there is a `doubt`.
  void require_no_doubt() const;

  template <class T>
  const T* origin_as() const {
    return dynamic_cast<const T*>(origin.get());
  }
};

}  // namespace tensorkeep
