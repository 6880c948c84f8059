#include "ops/scaled_codes.h"

#include <cstring>

#include "core/numbers.h"
#include "ops/ggml_blocks.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::uint64_t blocks_in(std::uint64_t count, std::uint64_t block) {
  return count / block + (count % block > 0 ? 1 : 0);
}

std::vector<float> floats_at(const Source& source, DType dtype, std::uint64_t first, std::size_t count) {
  std::vector<double> wide(count);
  widen(dtype, bytes_of(read_range(source, first * size_of(dtype), count * size_of(dtype))).data(), count, wide.data());
  return {wide.begin(), wide.end()};
}

std::vector<float> all_floats(const Tensor& table) {
  std::vector<float> values = floats_at(*table.source, table.dtype, 0, table.count());
  table.source->verify();
  return values;
}

void require_count(const Tensor& tensor, std::uint64_t count) {
  if (tensor.count() != count || !can_widen(tensor.dtype))
    damaged("{} is {} {}, where {} numbers are needed", quote(tensor.name), name_of(tensor.dtype),
            to_string(tensor.shape), count);
}

class ScaledByBlock final : public ElementSource {
 public:
  ScaledByBlock(const Tensor& codes, const Tensor& scales, Shape block)
      : ElementSource({codes.source, scales.source}, codes.count(), sizeof(float)),
        code_type_(codes.dtype),
        scale_type_(scales.dtype),
        shape_(codes.shape),
        block_(std::move(block)) {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    std::vector<float> values = floats_at(*inputs()[0], code_type_, first, count);
    const std::uint64_t width = shape_.back();
    const std::uint64_t block_width = block_.back();
    const std::uint64_t scales_in_row = blocks_in(width, block_width);
    std::vector<float> scales;
    std::optional<std::uint64_t> row_read;
    for (std::size_t done = 0; done < count;) {
      const std::uint64_t row = row_of_scales((first + done) / width);
      if (std::exchange(row_read, row) != row)
        scales = floats_at(*inputs()[1], scale_type_, row * scales_in_row, scales_in_row);
      for (std::uint64_t column = (first + done) % width; column < width && done < count; ++column)
        values[done++] *= scales[column / block_width];
    }
    std::memcpy(out, values.data(), count * sizeof(float));
  }

  std::uint64_t row_of_scales(std::uint64_t row) const {
    std::uint64_t found = 0;
    std::uint64_t stride = 1;
    for (std::size_t axis = shape_.size() - 1; axis-- > 0;) {
      found += row % shape_[axis] / block_[axis] * stride;
      stride *= blocks_in(shape_[axis], block_[axis]);
      row /= shape_[axis];
    }
    return found;
  }

  DType code_type_;
  DType scale_type_;
  Shape shape_;
  Shape block_;
};

class DecodedFourBits final : public ElementSource {
 public:
  explicit DecodedFourBits(const FourBitCodes& stored)
      : ElementSource({stored.codes->source, stored.scales->source}, stored.count, sizeof(float)),
        values_(all_floats(*stored.values)),
        scale_type_(stored.scales->dtype),
        block_(stored.block),
        block_of_scales_(stored.block_of_scales),
        offset_of_scales_(stored.offset_of_scales) {
    if (!stored.values_of_scales) return;
    values_of_scales_ = all_floats(*stored.values_of_scales);
    scales_of_scales_ = all_floats(*stored.scales_of_scales);
  }

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const std::string codes = read_range(*inputs()[0], first / 2, blocks_in(first + count, 2) - first / 2);
    const std::uint64_t first_block = first / block_;
    const std::vector<float> scales = scales_at(first_block, blocks_in(first + count, block_) - first_block);
    for (std::uint64_t at = first; at < first + count; ++at) {
      const unsigned pair = static_cast<unsigned char>(codes[at / 2 - first / 2]);
      const float value = values_[at % 2 == 0 ? pair >> 4 : pair & 15] * scales[at / block_ - first_block];
      std::memcpy(out + (at - first) * sizeof(float), &value, sizeof(float));
    }
  }

  std::vector<float> scales_at(std::uint64_t first, std::size_t count) const {
    std::vector<float> scales = floats_at(*inputs()[1], scale_type_, first, count);
    for (std::size_t i = 0; i < count && !values_of_scales_.empty(); ++i) {
      const float value = values_of_scales_[static_cast<std::size_t>(scales[i])];
      scales[i] = value * scales_of_scales_[(first + i) / block_of_scales_] + offset_of_scales_;
    }
    return scales;
  }

  std::vector<float> values_;
  std::vector<float> values_of_scales_;
  std::vector<float> scales_of_scales_;
  DType scale_type_;
  std::uint64_t block_;
  std::uint64_t block_of_scales_;
  float offset_of_scales_;
};

constexpr std::size_t kMxfp4Bytes = 16;

/// Its elements are whole blocks of floats.
class DecodedMxfp4 final : public ElementSource {
 public:
  DecodedMxfp4(const SourcePtr& blocks, const SourcePtr& exponents)
      : ElementSource({blocks, exponents}, exponents->size(), 2 * kMxfp4Bytes * sizeof(float)) {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const std::string codes = read_range(*inputs()[0], first * kMxfp4Bytes, count * kMxfp4Bytes);
    const std::string exponents = read_range(*inputs()[1], first, count);
    for (std::size_t i = 0; i < codes.size(); ++i) {
      const unsigned pair = static_cast<unsigned char>(codes[i]);
      const unsigned exponent = static_cast<unsigned char>(exponents[i / kMxfp4Bytes]);
      const float values[] = {mxfp4_value(pair & 15, exponent), mxfp4_value(pair >> 4, exponent)};
      std::memcpy(out + i * sizeof(values), values, sizeof(values));
    }
  }
};

}  // namespace

SourcePtr scaled_by_block(const Tensor& codes, const Tensor& scales, const Shape& block) {
  std::uint64_t blocks = 1;
  for (std::size_t axis = 0; axis < block.size(); ++axis) blocks *= blocks_in(codes.shape[axis], block[axis]);
  require_count(scales, blocks);
  return std::make_shared<ScaledByBlock>(codes, scales, block);
}

SourcePtr decoded_four_bits(const FourBitCodes& stored) {
  if (stored.codes->source->size() != blocks_in(stored.count, 2) || stored.block == 0)
    damaged("its {} bytes are not the codes of {} numbers", stored.codes->source->size(), stored.count);
  require_count(*stored.values, 16);
  require_count(*stored.scales, blocks_in(stored.count, stored.block));
  if (stored.values_of_scales) {
    if (stored.scales->dtype != DType::kUInt8 || !stored.scales_of_scales || stored.block_of_scales == 0)
      damaged("its scales are not quantised as its state says");
    require_count(*stored.values_of_scales, 256);
    require_count(*stored.scales_of_scales, blocks_in(stored.scales->count(), stored.block_of_scales));
  } else if (!is_float(stored.scales->dtype)) {
    damaged("its scales are quantised, and their own scales are missing");
  }
  return std::make_shared<DecodedFourBits>(stored);
}

SourcePtr decoded_mxfp4(const Tensor& blocks, const Tensor& exponents) {
  if (blocks.source->size() != kMxfp4Bytes * exponents.source->size())
    damaged("its shape {} does not fit its scales' {}", to_string(blocks.shape), to_string(exponents.shape));
  return std::make_shared<DecodedMxfp4>(blocks.source, exponents.source);
}

}  // namespace tensorkeep
