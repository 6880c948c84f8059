#pragma once

#include <mutex>
#include <span>

#include "tensorkeep/core/matrix.h"
#include "tensorkeep/core/model.h"

namespace tensorkeep {

using Names = std::initializer_list<std::string_view>;

/// What an encoder's output, and the input that takes it, may be called.
inline const Names kMemoryNames{"memory", "hidden", "encoder_out"};

/// Whether a name holds one of the words, in any letter case.
bool mentions(std::string_view name, Names words);

Tensor float_tensor(const std::string& name, Shape shape, std::vector<float> values);
Tensor integer_tensor(const std::string& name, Shape shape, std::vector<std::int64_t> values);
/// Padded on the right, or the left, with `padding`.
Tensor id_tensor(const std::string& name, const std::vector<std::vector<int>>& rows, int padding = 0,
                 bool on_the_left = false);
/// The tensor in memory, in another dtype.
Tensor in_memory(Tensor tensor, DType dtype);
/// Requires a float32 tensor from in_memory().
std::span<const float> floats_of(const Tensor& tensor);
/// With a column for each step along the last dimension.
Matrix matrix_of(const Tensor& tensor);
Matrix transposed(const Matrix& matrix);
/// The chosen rows of the first dimension, in memory.
Tensor gathered(const Tensor& tensor, const std::vector<std::size_t>& rows);

/// The first with one of the words in its name, trying the words in order; or null.
const Tensor* find_output(const std::vector<Tensor>& outputs, Names words);
bool is_attention(const Tensor& output);

/// A Model whose inputs are known by their names. May be run from several threads, one at a time.
class Network {
 public:
  Network(std::shared_ptr<Model> model, std::string path)
      : model_(std::move(model)), path_(std::move(path)), ports_(model_->inputs()), metadata_(model_->metadata()) {}

  const std::string& path() const { return path_; }
  const std::vector<Port>& ports() const { return ports_; }
  /// From the model's metadata. Empty if that lacks it.
  std::string stated(const std::string& key) const;
  const Port* find(Names words) const;
  /// The input that is no length, mask or the like. Throws MismatchError if there is not just one.
  const Port& main_port() const;

  /// For a small model that has no threads of its own: runs need not take turns, if it is thread-safe.
  void allow_runs_side_by_side() { takes_turns_ = !model_->is_thread_safe(); }

  /// Each port gets the tensor of its name, in its dtype; other tensors are left out.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);
  /// For one unpadded sequence of shape [1, length, ...]: adds its length and mask where the model takes them.
  std::vector<Tensor> run_on(Tensor sequence, std::vector<Tensor> more = {}, std::size_t time_axis = 1);

  /// find_output(), or else the only float output that is no mask, length or attention. Throws MismatchError.
  const Tensor& main_output(const std::vector<Tensor>& outputs, Names words) const;

 private:
  std::shared_ptr<Model> model_;
  std::string path_;
  std::vector<Port> ports_;
  std::map<std::string, std::string> metadata_;
  bool takes_turns_ = true;
  std::mutex mutex_;
};

}  // namespace tensorkeep
