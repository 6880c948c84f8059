#include "store/step_file.h"

#include <atomic>
#include <cmath>

#include "core/numbers.h"
#include "formats/safetensors.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

/// Passes floats through, and notices divergence. Minus infinity does not count: masks hold it.
class StepFile::Watched final : public ElementSource {
 public:
  explicit Watched(const Tensor& tensor)
      : ElementSource({tensor.source}, tensor.count(), size_of(tensor.dtype)), dtype_(tensor.dtype) {}

  mutable std::atomic<bool> diverged = false;

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    inputs()[0]->read(first * element_size(), {out, count * element_size()});
    if (diverged || all_finite(dtype_, out, count)) return;
    std::vector<double> values(count);
    widen(dtype_, out, count, values.data());
    const bool scalar = size() == element_size();
    if (std::ranges::any_of(values, [&](double value) { return std::isnan(value) || (value == HUGE_VAL && !scalar); }))
      diverged = true;
  }

  DType dtype_;
};

StepFile::StepFile(const std::vector<Tensor>& tensors, Holds holds, std::string_view framework) {
  std::vector<Tensor> stored;
  stored.reserve(tensors.size());
  for (const Tensor& tensor : tensors) stored.push_back(prepare(tensor, holds));
  const Value for_loaders = Value::map();
  if (!framework.empty()) for_loaders.add("format", framework);
  const SafetensorsFile file(stored, for_loaders);
  header_ = file.header;
  layout_.add(header_);
  for (const Tensor* tensor : file.order) {
    tensors_[tensor->name].offset = layout_.size();
    layout_.add(tensor->source);
  }
}

StepFile::StepFile(const SourcePtr& content) : side_file_(checksummed(content, Crc::kCastagnoli)) {
  layout_.add(side_file_);
}

Tensor StepFile::prepare(Tensor tensor, Holds holds) {
  if (is_text(tensor.dtype)) {
    fail("tensor {} is of {}, which a run cannot hold\n  hint: save text as plain values", quote(tensor.name),
         name_of(tensor.dtype));
  }
  Outgoing& outgoing = tensors_[tensor.name];
  if (holds == Holds::kModel && is_float(tensor.dtype))
    tensor.source = outgoing.watched = std::make_shared<Watched>(tensor);
  for_each_block(tensor.source->size(), kChecksumBlock, [&](std::uint64_t at, std::size_t size) {
    outgoing.blocks.push_back(checksummed(slice(tensor.source, at, size), Crc::kCastagnoli));
  });
  tensor.source = concatenate({outgoing.blocks.begin(), outgoing.blocks.end()});
  if (!safetensors_format().holds(tensor.dtype)) {
    tensor.dtype = DType::kUInt8;
    tensor.shape = {static_cast<std::int64_t>(tensor.source->size())};
  }
  return tensor;
}

FileChecksums StepFile::checksums() const {
  if (side_file_) return {side_file_->checksum(), side_file_->size()};
  FileChecksums sums{crc_of(header_), header_.size()};
  for (const auto& [name, outgoing] : tensors_) {
    FileChecksums::OfTensor& tensor = sums.tensors[name];
    tensor.offset = outgoing.offset;
    for (const ChecksummedPtr& block : outgoing.blocks) tensor.blocks.push_back(block->checksum());
    tensor.is_weight = outgoing.watched != nullptr;
    tensor.diverged = tensor.is_weight && outgoing.watched->diverged;
  }
  return sums;
}

}  // namespace tensorkeep
