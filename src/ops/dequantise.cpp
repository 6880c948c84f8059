#include "ops/dequantise.h"

#include <bit>
#include <unordered_set>

#include "containers/json.h"
#include "conventions/tensor_facts.h"
#include "core/limits.h"
#include "core/numbers.h"
#include "core/views.h"
#include "io/paths.h"
#include "ops/ggml_blocks.h"
#include "ops/scaled_codes.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/select.h"

namespace tensorkeep {
namespace {

/// How many of `size` elements share each of `scales`. The last block may be short, so that is not always plain.
std::int64_t block_along(std::int64_t size, std::int64_t scales, std::int64_t stated) {
  const auto fits = [&](std::int64_t block) { return block > 0 && (size - 1) / block + 1 == scales; };
  if (scales == 1) return size;
  if (scales == size) return 1;
  if (fits(stated)) return stated;
  const std::int64_t even = size / scales;
  const auto power_of_two =
      static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>((size - 1) / scales + 1)));
  const bool divides = size % scales == 0;
  if (divides && (even == power_of_two || !fits(power_of_two))) return even;
  if (!divides && fits(power_of_two)) return power_of_two;
  fail("nothing says how its {} rows or columns share {} scales\n  hint: put the model's config.json beside it", size,
       scales);
}

class Dequantiser {
 public:
  Dequantiser(const Checkpoint& checkpoint, const StatedQuantisation& stated)
      : tensors_(checkpoint.by_name()),
        stated_block_(stated.block),
        expects_scales_(stated.is_stated ||
                        std::ranges::any_of(checkpoint.tensors,
                                            [](const Tensor& tensor) { return tensor.quantisation != nullptr; })),
        can_rename_(checkpoint.tree.is_null()) {}

  /// The tensors that only served to decode others.
  std::unordered_set<std::string> spent;

  /// Nothing if it is no code, or one that we do not decode.
  std::optional<Tensor> decoded(const Tensor& codes) {
    if (codes.encoded || codes.kind == TensorKind::kScale || codes.count() == 0) return std::nullopt;
    Tensor plain = codes;
    plain.source = decoded_blocks(codes.source, codes.dtype);
    if (!plain.source) decode_four_bits(codes, plain);
    if (!plain.source) decode_mxfp4_pair(codes, plain);
    if (!plain.source && is_float8(codes.dtype)) decode_eight_bits(codes, plain);
    if (!plain.source) return std::nullopt;
    plain.dtype = DType::kFloat32;
    plain.quantisation = nullptr;
    plain.view.reset();
    return plain;
  }

 private:
  const Tensor* find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : found->second;
  }

  const Tensor* take(const std::string& name) {
    spent.insert(name);
    return find(name);
  }

  void decode_four_bits(const Tensor& codes, Tensor& plain) {
    const Tensor* state = take(codes.name + ".quant_state.bitsandbytes__nf4");
    if (!state) state = take(codes.name + ".quant_state.bitsandbytes__fp4");
    if (!state) return;
    const Value settings = parse_json(read_all(*state->source, limits::kNameBytes));
    plain.shape = settings.at("shape").integers();
    FourBitCodes stored{.count = plain.count(),
                        .block = element_count({settings.at("blocksize").integer()}),
                        .codes = &codes,
                        .values = take(codes.name + ".quant_map"),
                        .scales = take(codes.name + ".absmax"),
                        .values_of_scales = take(codes.name + ".nested_quant_map"),
                        .scales_of_scales = take(codes.name + ".nested_absmax")};
    if (!stored.values || !stored.scales) damaged("its quant_map or its absmax is missing");
    if (stored.values_of_scales) {
      stored.block_of_scales = element_count({settings.at("nested_blocksize").integer()});
      stored.offset_of_scales = static_cast<float>(settings.at("nested_offset").number());
    }
    plain.source = decoded_four_bits(stored);
  }

  /// Transformers' gpt-oss has "NAME_blocks" of [experts, out, groups, 16] for a "NAME" of [experts, in, out].
  void decode_mxfp4_pair(const Tensor& codes, Tensor& plain) {
    const std::string name = without_suffix(codes.name, "_blocks");
    const Tensor* exponents = find(name + "_scales");
    if (name == codes.name || !exponents || codes.dtype != DType::kUInt8 || exponents->dtype != DType::kUInt8 ||
        codes.shape.size() != 4 || !can_rename_ || find(name))
      return;
    spent.insert(exponents->name);
    const std::int64_t inputs = 2 * codes.shape[2] * codes.shape[3];
    const std::int64_t outputs = codes.shape[1];
    plain.name = name;
    plain.shape = {codes.shape[0], inputs, outputs};
    plain.source = strided(decoded_mxfp4(codes, *exponents), sizeof(float), plain.shape, {inputs * outputs, 1, inputs});
  }

  void decode_eight_bits(const Tensor& codes, Tensor& plain) {
    if (!codes.quantisation) {
      if (expects_scales_ && codes.role == Role::kModel)
        fail("its scale is missing\n  hint: if this is one shard, name the folder");
      plain.source = converted(codes.source, codes.dtype, DType::kFloat32, codes.name);
      return;
    }
    // Despite its name, the first is multiplied too.
    const Tensor* scales = find(codes.name + "_scale_inv");
    if (!scales) scales = find(codes.name + "_scale");
    const bool has_more_scales = find(codes.name + "_scale_2") || find(codes.name + "_global_scale") ||
                                 find(codes.name + "_g_idx") ||
                                 find(without_suffix(codes.name, "weight") + "pre_quant_scale");
    if (!scales || has_more_scales || is_integer(scales->dtype) || scales->count() == 0 || codes.shape.empty()) return;
    Shape grid = scales->count() == 1 ? Shape() : scales->shape;
    const bool has_one_for_each_row = grid.size() == 1 && grid[0] == codes.shape[0];
    if (!grid.empty() && !has_one_for_each_row && grid.size() != codes.shape.size()) return;
    grid.resize(codes.shape.size(), 1);
    Shape block(grid.size());
    for (std::size_t from_end = 1; from_end <= grid.size(); ++from_end) {
      const std::size_t axis = grid.size() - from_end;
      const std::int64_t stated = from_end <= stated_block_.size() ? stated_block_[stated_block_.size() - from_end] : 0;
      block[axis] = block_along(codes.shape[axis], grid[axis], stated);
    }
    plain.source = scaled_by_block(codes, *scales, block);
    spent.insert({scales->name, without_suffix(codes.name, "weight") + "input_scale"});
  }

  std::unordered_map<std::string_view, const Tensor*> tensors_;
  Shape stated_block_;
  bool expects_scales_;
  bool can_rename_;
};

}  // namespace

Checkpoint dequantise(Checkpoint checkpoint, const StatedQuantisation& stated, const Observer& observer) {
  if (stated.has_transforms)
    fail(
        "{}: its weights were rotated for quantising (transform_config), so as plain floats they would be another "
        "model",
        checkpoint.path);
  ensure_facts(checkpoint);
  Dequantiser dequantiser(checkpoint, stated);
  std::vector<Tensor> tensors;
  std::vector<std::string> decoded;
  for (const Tensor& tensor : checkpoint.tensors) {
    const auto plain = with_context(text("{}: tensor {}", checkpoint.path, quote(tensor.name)),
                                    [&] { return dequantiser.decoded(tensor); });
    tensors.push_back(plain.value_or(tensor));
    if (plain) decoded.push_back(tensor.name);
  }
  if (decoded.empty()) return checkpoint;
  checkpoint.tensors = std::move(tensors);
  drop_tensors(checkpoint, [&](const Tensor& tensor) {
    const bool is_of_cache =
        stated.is_stated && (tensor.name.ends_with(".k_scale") || tensor.name.ends_with(".v_scale"));
    return dequantiser.spent.contains(tensor.name) || (is_of_cache && tensor.count() == 1);
  });
  checkpoint.was_dequantised = true;
  decide_facts(checkpoint);
  observer.tally("dequantised", "tensor", decoded);
  return checkpoint;
}

void require_dequantised(const Checkpoint& checkpoint) {
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.role != Role::kModel || !holds_codes(tensor)) continue;
    const bool has_name = tensor.quantisation && !tensor.quantisation->scheme.empty();
    fail("{}: tensor {} is quantised in a way that we do not decode: {}{}\n  hint: --drop leaves it out",
         checkpoint.path, quote(tensor.name), has_name ? tensor.quantisation->scheme + ", stored as " : "",
         name_of(tensor.dtype));
  }
}

}  // namespace tensorkeep
