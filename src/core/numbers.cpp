#include "core/numbers.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "core/simd.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using std::bit_cast;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

/// The float32 bits of `value` rounded to odd, from which a second rounding to fewer bits is as good as a single one.
inline uint32_t round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const double back = nearest;
  const uint32_t away = std::fabs(back) > std::fabs(value) ? 1 : 0;
  const uint32_t inexact = std::fabs(back) < std::fabs(value) ? 1 : 0;
  return (bit_cast<uint32_t>(nearest) - away) | away | inexact;
}

// Each float type gives its bits, its exponent mask, and branch-free conversions that the compiler can vectorise.
struct Float64 {
  using Bits = uint64_t;
  static constexpr Bits kExponent = 0x7ff0'0000'0000'0000;
  static double decode(Bits bits) { return bit_cast<double>(bits); }
  static Bits encode(double value) { return bit_cast<Bits>(value); }
};

struct Float32 {
  using Bits = uint32_t;
  static constexpr Bits kExponent = 0x7f80'0000;
  static double decode(Bits bits) { return bit_cast<float>(bits); }
  static Bits encode(double value) { return bit_cast<Bits>(static_cast<float>(value)); }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr Bits kExponent = 0x7f80;
  static double decode(Bits bits) { return bit_cast<float>(uint32_t{bits} << 16); }
  static Bits encode(double value) {
    const uint32_t bits = round_to_odd(value);
    const bool nan = (bits & 0x7fff'ffff) > Float32::kExponent;
    return static_cast<Bits>((nan ? bits : bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr Bits kExponent = 0x7c00;
  static constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;

  static double decode(Bits bits) {
    const uint32_t magnitude = bits & 0x7fffU;
    const uint32_t normal = (magnitude << 13) + (magnitude >= kExponent ? 2 * kRebias : kRebias);
    const auto subnormal = bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (uint32_t{bits} & 0x8000) << 16);
  }

  static Bits encode(double value) {
    const uint32_t bits = round_to_odd(value);
    const uint32_t magnitude = bits & 0x7fff'ffff;
    // Adding a half lines a subnormal's bits up with the end of the mantissa, and the addition rounds them.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
    const uint32_t normal =
        std::min<uint32_t>((magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13, kExponent);
    const uint32_t number = magnitude < bit_cast<uint32_t>(0x1p-14F) ? subnormal : normal;
    const uint32_t nan = kExponent | ((magnitude >> 13) & 0x3ff);
    return static_cast<Bits>((magnitude > Float32::kExponent ? nan : number) | ((bits >> 16) & 0x8000));
  }
};

template <class Action>
auto with_float(DType dtype, const Action& action) {
  switch (dtype) {
    case DType::kFloat16: return action(Float16());
    case DType::kBFloat16: return action(BFloat16());
    case DType::kFloat32: return action(Float32());
    case DType::kFloat64: return action(Float64());
    default: fail("cannot do maths on {}", name_of(dtype));
  }
}

template <class Action>
auto with_integer(DType dtype, const Action& action) {
  switch (dtype) {
    case DType::kInt8: return action(std::int8_t{});
    case DType::kInt16: return action(std::int16_t{});
    case DType::kInt32: return action(std::int32_t{});
    case DType::kInt64: return action(std::int64_t{});
    case DType::kUInt16: return action(uint16_t{});
    case DType::kUInt32: return action(uint32_t{});
    case DType::kUInt64: return action(uint64_t{});
    default: return action(std::uint8_t{});
  }
}

/// Which patterns are no finite numbers.
enum class Specials : std::uint8_t { kTopExponent, kAllOnes, kMinusZero };

struct Float8Layout {
  int mantissa_bits;
  int bias;
  Specials specials;
};

Float8Layout layout_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3FN: return {3, 7, Specials::kAllOnes};
    case DType::kFloat8E5M2: return {2, 15, Specials::kTopExponent};
    case DType::kFloat8E4M3FNUZ: return {3, 8, Specials::kMinusZero};
    case DType::kFloat8E5M2FNUZ: return {2, 16, Specials::kMinusZero};
    case DType::kFloat8E3M4: return {4, 3, Specials::kTopExponent};
    case DType::kFloat8E4M3: return {3, 7, Specials::kTopExponent};
    default: return {3, 11, Specials::kMinusZero};
  }
}

double decode_float8(DType dtype, int bits) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  if (dtype == DType::kFloat8E8M0FNU) return bits == 0xff ? kNan : std::ldexp(1.0, bits - 127);
  const auto [mantissa_bits, bias, specials] = layout_of(dtype);
  const int exponent = (bits & 0x7f) >> mantissa_bits;
  const int fraction = bits & ((1 << mantissa_bits) - 1);
  const double sign = bits & 0x80 ? -1 : 1;
  if (specials == Specials::kAllOnes && (bits & 0x7f) == 0x7f) return kNan;
  if (specials == Specials::kMinusZero && bits == 0x80) return kNan;
  if (specials == Specials::kTopExponent && exponent == 0x7f >> mantissa_bits)
    return fraction == 0 ? sign * std::numeric_limits<double>::infinity() : kNan;
  const int mantissa = fraction | (exponent ? 1 << mantissa_bits : 0);
  return sign * std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
}

const std::array<double, 256>& float8_values(DType dtype) {
  constexpr int kFirst = static_cast<int>(DType::kFloat8E4M3FN);
  constexpr int kTypes = static_cast<int>(DType::kFloat8E4M3B11FNUZ) - kFirst + 1;
  static const auto kTables = [] {
    std::array<std::array<double, 256>, kTypes> tables{};
    for (int type = 0; type < kTypes; ++type) {
      for (int bits = 0; bits < 256; ++bits)
        tables[type][bits] = decode_float8(static_cast<DType>(kFirst + type), bits);
    }
    return tables;
  }();
  return kTables[static_cast<int>(dtype) - kFirst];
}

class Converted final : public ElementSource {
 public:
  Converted(const SourcePtr& source, DType from, DType to, std::string label)
      : ElementSource({source}, source->size() / size_of(from), size_of(to)),
        from_(from),
        to_(to),
        label_(std::move(label)) {}

 private:
  void compute(uint64_t first, std::size_t count, std::byte* out) const override {
    const std::size_t block = std::min(count, access() == Access::kLargeBlocks ? 4 * kBlockBytes : kBlockBytes / 4);
    const Buffer stored(block * size_of(from_));
    const Buffer wide(block * sizeof(double));
    for_each_block(count, block, [&](uint64_t at, std::size_t size) {
      inputs()[0]->read((first + at) * size_of(from_), stored.first(size * size_of(from_)));
      std::byte* to = out + at * size_of(to_);
      if (from_ == DType::kBFloat16 && to_ == DType::kFloat32) {
        // By bits, so that even a signalling NaN comes through unchanged.
        for (std::size_t i = 0; i < size; ++i) store(to + 4 * i, uint32_t{stored.as<uint16_t>()[i]} << 16);
      } else if (is_integer(from_)) {
        convert_integers(stored.data(), size, wide.as<double>(), to);
      } else {
        widen(from_, stored.data(), size, wide.as<double>());
        if (!narrow(wide.as<double>(), size, 1, to_, to)) check_overflow(wide.as<double>(), size, to);
      }
    });
  }

  void check_overflow(const double* values, std::size_t count, const std::byte* results) const {
    for (std::size_t i = 0; i < count; ++i) {
      if (std::isfinite(values[i]) && !all_finite(to_, results + i * size_of(to_), 1)) {
        fail("{} holds {:g}, which is too large for {}\n  hint: choose a wider dtype, or --drop the tensor", label_,
             values[i], name_of(to_));
      }
    }
  }

  /// Neither type holds all values of the other, so they are compared both ways.
  template <class Integer>
  static bool is_exactly(double number, Integer integer) {
    return number == static_cast<double>(integer) && number < std::ldexp(1.0, std::numeric_limits<Integer>::digits) &&
           static_cast<Integer>(number) == integer;
  }

  void convert_integers(const std::byte* in, std::size_t count, double* wide, std::byte* out) const {
    if (is_float(to_)) {
      widen(from_, in, count, wide);
      narrow(wide, count, 1, to_, out);
      widen(to_, out, count, wide);
    }
    with_integer(from_, [&]<class From>(From) {
      with_integer(to_, [&]<class To>(To) {
        for (std::size_t i = 0; i < count; ++i) {
          const auto value = load<From>(in + i * sizeof(From));
          const bool exact = is_float(to_) ? is_exactly(wide[i], value) : std::in_range<To>(value);
          if (!exact) fail("{} holds {}, which {} cannot hold\n  hint: --drop the tensor", label_, value, name_of(to_));
          if (!is_float(to_)) store(out + i * sizeof(To), static_cast<To>(value));
        }
      });
    });
  }

  DType from_;
  DType to_;
  std::string label_;
};

}  // namespace

bool is_float8(DType dtype) { return dtype >= DType::kFloat8E4M3FN && dtype <= DType::kFloat8E4M3B11FNUZ; }

bool can_widen(DType dtype) { return is_integer(dtype) || is_float(dtype) || is_float8(dtype); }

void widen(DType dtype, const std::byte* in, std::size_t count, double* out) {
  if (is_float8(dtype)) {
    const auto& values = float8_values(dtype);
    for (std::size_t i = 0; i < count; ++i) out[i] = values[std::to_integer<std::size_t>(in[i])];
  } else if (is_integer(dtype)) {
    with_integer(dtype, [&]<class T>(T) {
      for (std::size_t i = 0; i < count; ++i) out[i] = static_cast<double>(load<T>(in + i * sizeof(T)));
    });
  } else {
    accumulate(dtype, in, count, 1, true, out);
  }
}

void accumulate(DType dtype, const std::byte* in, std::size_t count, double weight, bool first, double* sums) {
  with_float(dtype, [&]<class F>(F) {
    using Bits = typename F::Bits;
    vectorised([=] {
      const std::byte* __restrict from = in;
      double* __restrict to = sums;
      const double factor = weight;
      const std::size_t size = count;
      if (first) {
        for (std::size_t i = 0; i < size; ++i) to[i] = factor * F::decode(load<Bits>(from + i * sizeof(Bits)));
      } else {
        for (std::size_t i = 0; i < size; ++i) to[i] += factor * F::decode(load<Bits>(from + i * sizeof(Bits)));
      }
    });
  });
}

bool narrow(const double* in, std::size_t count, double divisor, DType dtype, std::byte* out) {
  with_float(dtype, [&]<class F>(F) {
    vectorised([=] {
      const double* __restrict from = in;
      std::byte* __restrict to = out;
      const double by = divisor;
      const std::size_t size = count;
      if (by == 1) {
        for (std::size_t i = 0; i < size; ++i) store(to + i * sizeof(typename F::Bits), F::encode(from[i]));
      } else {
        for (std::size_t i = 0; i < size; ++i) store(to + i * sizeof(typename F::Bits), F::encode(from[i] / by));
      }
    });
  });
  return all_finite(dtype, out, count);
}

bool all_finite(DType dtype, const std::byte* in, std::size_t count) {
  if (kind_of(dtype) == DTypeKind::kComplex) return all_finite(component_of(dtype), in, 2 * count);
  if (is_float8(dtype)) {
    const auto& values = float8_values(dtype);
    return std::all_of(in, in + count,
                       [&](std::byte bits) { return std::isfinite(values[std::to_integer<std::size_t>(bits)]); });
  }
  if (!is_float(dtype)) return true;
  return with_float(dtype, [&]<class F>(F) {
    using Bits = typename F::Bits;
    return vectorised([=] {
      Bits largest = 0;
      for (std::size_t i = 0; i < count; ++i) {
        largest = std::max(largest, static_cast<Bits>(load<Bits>(in + i * sizeof(Bits)) & F::kExponent));
      }
      return largest != F::kExponent;
    });
  });
}

SourcePtr converted(SourcePtr source, DType from, DType to, std::string label) {
  if (from == to) return source;
  return std::make_shared<Converted>(source, from, to, std::move(label));
}

}  // namespace tensorkeep
