#include "core/numbers.h"

#include <cmath>
#include <numeric>

#include "support.h"

namespace tensorkeep::testing {
namespace {

struct Half {
  DType dtype;
  int mantissa_bits;
  int bias;

  std::uint16_t infinity() const { return static_cast<std::uint16_t>(0x7fff >> mantissa_bits << mantissa_bits); }

  /// From the definition. Infinity's pattern gives the power of two at which it begins.
  double magnitude(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits & ((1 << mantissa_bits) - 1);
    return std::ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
  }
};

constexpr Half kHalves[] = {{DType::kFloat16, 10, 15}, {DType::kBFloat16, 7, 127}};

std::vector<std::uint16_t> narrowed(const std::vector<double>& values, DType dtype) {
  std::vector<std::uint16_t> bits(values.size());
  narrow(values.data(), values.size(), 1, dtype, reinterpret_cast<std::byte*>(bits.data()));
  return bits;
}

TEST(Numbers, WidensEveryHalfPrecisionPattern) {
  std::vector<std::uint16_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const Half& half : kHalves) {
    std::vector<double> values(patterns.size());
    widen(half.dtype, reinterpret_cast<const std::byte*>(patterns.data()), patterns.size(), values.data());
    for (const int bits : patterns) {
      const int magnitude = bits & 0x7fff;
      ASSERT_EQ(std::signbit(values[bits]), bits >= 0x8000);
      ASSERT_EQ(std::isnan(values[bits]), magnitude > half.infinity());
      if (magnitude > half.infinity()) continue;
      ASSERT_EQ(std::fabs(values[bits]), magnitude == half.infinity() ? HUGE_VAL : half.magnitude(magnitude)) << bits;
    }
  }
}

TEST(Numbers, RoundsOnceAroundEveryMidpoint) {
  for (const Half& half : kHalves) {
    std::vector<double> values;
    std::vector<std::uint16_t> expected;
    for (int low = 0; low < half.infinity(); ++low) {
      // A hair off the midpoint is the midpoint itself in float32: rounding twice would send it the wrong way.
      const double middle = (half.magnitude(low) + half.magnitude(low + 1)) / 2;
      values.insert(values.end(),
                    {half.magnitude(low), std::nextafter(middle, 0), middle, -std::nextafter(middle, HUGE_VAL)});
      for (const int bits : {low, low, low + low % 2, (low + 1) | 0x8000})
        expected.push_back(static_cast<std::uint16_t>(bits));
    }
    EXPECT_EQ(narrowed(values, half.dtype), expected) << name_of(half.dtype);
    EXPECT_EQ(narrowed({1e300, -HUGE_VAL, 1e-300}, half.dtype),
              (std::vector<std::uint16_t>{half.infinity(), static_cast<std::uint16_t>(half.infinity() | 0x8000), 0}));
    EXPECT_GT(narrowed({std::nan("")}, half.dtype)[0] & 0x7fff, half.infinity());
  }
}

TEST(Numbers, CastRefusesWhatWouldChange) {
  const auto cast_of = [](const Tensor& tensor, DType to) {
    return [=] { return read_all(*converted(tensor.source, tensor.dtype, to, "t")); };
  };
  EXPECT_TRUE(throws(cast_of(floats("t", {1, 1e30F}), DType::kFloat16), {"t holds 1e+30", "float16"}));
  EXPECT_EQ(cast_of(floats("t", {-HUGE_VALF}), DType::kFloat16)(), std::string("\x00\xfc", 2));
  const Tensor large = tensor_of<std::int64_t>("t", DType::kInt64, {1}, {(1 << 24) + 1});
  EXPECT_TRUE(throws(cast_of(large, DType::kFloat32), {"16777217"}));
  for (const std::int64_t beyond : {(std::int64_t{1} << 53) + 1, std::numeric_limits<std::int64_t>::max()})
    EXPECT_TRUE(
        throws(cast_of(tensor_of<std::int64_t>("t", DType::kInt64, {1}, {beyond}), DType::kFloat64), {"cannot"}));
  const Tensor least = tensor_of<std::int64_t>("t", DType::kInt64, {1}, {std::numeric_limits<std::int64_t>::min()});
  EXPECT_EQ(load<double>(cast_of(least, DType::kFloat64)().data()), -0x1p63);
  EXPECT_TRUE(throws(cast_of(large, DType::kInt16), {"int16 cannot hold"}));
  EXPECT_EQ(load<std::int32_t>(cast_of(large, DType::kInt32)().data()), (1 << 24) + 1);
}

}  // namespace
}  // namespace tensorkeep::testing
