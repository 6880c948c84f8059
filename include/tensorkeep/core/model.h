#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

/// One input or output of a model.
struct Port {
  std::string name;
  std::optional<DType> dtype;
  /// Nothing if even the rank is unknown; -1 for a dimension that is.
  std::optional<Shape> shape;
  /// In a TensorFlow graph: "node:0".
  std::string tensor;
};

/// Named tensors in, named tensors out. The library runs no network itself: Python implements this over ONNX Runtime,
/// TensorFlow and Keras, and a C++ program implements it over its own runtime.
class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  virtual std::vector<Port> inputs() const = 0;
  /// What the file says of itself, as ONNX's `metadata_props` do.
  virtual std::map<std::string, std::string> metadata() const { return {}; }
  /// Whether several threads may be in run() at once.
  virtual bool is_thread_safe() const { return false; }
  /// Tensors are named as the ports are.
  virtual std::vector<Tensor> run(const std::vector<Tensor>& inputs) = 0;
};

struct ModelOptions {
  /// "cpu", "cuda" or "cuda:1".
  std::string device = "cpu";
  /// 0 leaves it to the runtime.
  int threads = 0;
  /// For a SavedModel that has several.
  std::string signature;
  /// For a TensorFlow graph: the tensors to feed and to fetch, if not its placeholders and likely outputs.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// For a graph with variables: the checkpoint to restore them from, if not its own.
  std::string checkpoint;
  /// Runs a TensorFlow graph op by op. Its rewrites fuse and fold ops, differently where weights are constants.
  bool without_rewrites = false;
};

/// The networks of one model, by what they do: "whole"; or "encoder", "decoder", "cached_decoder", "ctc" and "joiner".
using ModelParts = std::map<std::string, std::shared_ptr<Model>>;

using ModelLoader = std::function<std::unique_ptr<Model>(const std::string& path, const ModelOptions&)>;

}  // namespace tensorkeep
