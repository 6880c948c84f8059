#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

namespace tensorkeep {

inline bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }

/// The quick way to read "12" or "-0.25", which is most of a log. NaN for all else, which parse_double then takes.
/// With up to 15 digits, both sides of the division are exact, so the result is the same as parse_double's.
inline double short_decimal(std::string_view spelled, char decimal_mark = '.') {
  static constexpr std::array<double, 16> kPowersOfTen = {1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                                          1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
  const bool is_negative = spelled.starts_with('-');
  if (is_negative) spelled.remove_prefix(1);
  if (spelled.empty() || spelled.size() >= kPowersOfTen.size()) return NAN;
  std::int64_t digits = 0;
  std::size_t at = 0;
  for (; at < spelled.size() && is_decimal_digit(spelled[at]); ++at) digits = 10 * digits + (spelled[at] - '0');
  std::size_t decimals = 0;
  if (at > 0 && at < spelled.size() && spelled[at] == decimal_mark) {
    decimals = spelled.size() - ++at;
    for (; at < spelled.size() && is_decimal_digit(spelled[at]); ++at) digits = 10 * digits + (spelled[at] - '0');
  }
  if (at < spelled.size()) return NAN;
  auto value = static_cast<double>(digits);
  if (decimals > 0) value /= kPowersOfTen[decimals];
  return is_negative ? -value : value;
}

}  // namespace tensorkeep
