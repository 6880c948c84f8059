// Only this file holds fmt's engine; the others call format_arguments().
#define FMT_HEADER_ONLY
#include "tensorkeep/core/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <random>

namespace tensorkeep {
namespace {

template <class Number>
std::optional<Number> parse_number(std::string_view digits) {
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number{};
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || stop != end) return std::nullopt;
  return number;
}

std::optional<double> parse_quantity(std::string_view quantity,
                                     std::initializer_list<std::pair<std::string_view, double>> units) {
  const std::size_t unit_start = std::min(quantity.find_first_not_of("0123456789."), quantity.size());
  const auto number = parse_double(quantity.substr(0, unit_start));
  const std::string unit = lower(trim(quantity.substr(unit_start)));
  for (const auto& [name, scale] : units) {
    if (number && unit == name) return *number * scale;
  }
  return std::nullopt;
}

/// The bytes of the first character. A byte that starts none counts as one.
std::string_view first_character(std::string_view utf8) {
  const auto size = static_cast<std::size_t>(std::countl_one(static_cast<unsigned char>(utf8[0])));
  const auto continues = [](char c) { return (c & 0xc0) == 0x80; };
  const bool is_whole =
      size >= 2 && size <= 4 && size <= utf8.size() && std::ranges::all_of(utf8.substr(1, size - 1), continues);
  return utf8.substr(0, is_whole ? size : 1);
}

unsigned code_of(std::string_view character) {
  unsigned code = static_cast<unsigned char>(character[0]);
  if (character.size() > 1) code &= 0x7fU >> character.size();
  for (const char c : character.substr(1)) code = code << 6 | (c & 0x3fU);
  return code;
}

bool is_control(unsigned code) {
  const bool overrides_direction = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) || overrides_direction;
}

}  // namespace

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::vector<std::string_view> split(std::string_view whole, char separator) {
  std::vector<std::string_view> parts;
  parts.reserve(std::ranges::count(whole, separator) + 1);
  for (std::size_t end = 0; (end = whole.find(separator)) != std::string_view::npos;) {
    parts.push_back(whole.substr(0, end));
    whole.remove_prefix(end + 1);
  }
  parts.push_back(whole);
  return parts;
}

std::string first_line_of(std::string_view lines) { return std::string(lines.substr(0, lines.find('\n'))); }

std::vector<std::string_view> words_of(std::string_view line) {
  std::vector<std::string_view> words;
  for (std::size_t start = 0, end = 0; end <= line.size(); ++end) {
    if (end < line.size() && line[end] != ' ' && line[end] != '\t') continue;
    if (end > start) words.push_back(line.substr(start, end - start));
    start = end + 1;
  }
  return words;
}

std::vector<std::string_view> characters_of(std::string_view utf8) {
  std::vector<std::string_view> characters;
  for (std::size_t start = 0, end = 1; end <= utf8.size(); ++end) {
    if (end < utf8.size() && (utf8[end] & 0xc0) == 0x80) continue;
    characters.push_back(utf8.substr(start, end - start));
    start = end;
  }
  return characters;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::format("{}", fmt::join(parts, separator));
}

std::string_view trim(std::string_view padded) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = padded.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return padded.substr(first, padded.find_last_not_of(kSpace) - first + 1);
}

std::string lower(std::string_view ascii) {
  std::string result(ascii);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string replace_all(std::string_view whole, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = 0; (at = whole.find(from)) != std::string_view::npos;) {
    result.append(whole.substr(0, at)).append(to);
    whole.remove_prefix(at + from.size());
  }
  return result.append(whole);
}

std::optional<std::int64_t> parse_int(std::string_view digits) { return parse_number<std::int64_t>(digits); }

std::optional<double> parse_double(std::string_view digits) { return parse_number<double>(digits); }

double parse_duration(std::string_view duration) {
  const auto seconds =
      parse_quantity(duration, {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}, {"d", 86400}});
  if (!seconds) fail("{} is not a duration\n  hint: write it like 90s, 30m, 2h or 1d", quote(duration));
  return *seconds;
}

std::uint64_t parse_size(std::string_view size) {
  const auto bytes = parse_quantity(size, {{"", 1},
                                           {"b", 1},
                                           {"k", 1e3},
                                           {"kb", 1e3},
                                           {"m", 1e6},
                                           {"mb", 1e6},
                                           {"g", 1e9},
                                           {"gb", 1e9},
                                           {"kib", 0x1p10},
                                           {"mib", 0x1p20},
                                           {"gib", 0x1p30}});
  if (!bytes || *bytes < 1 || *bytes > 0x1p62)
    fail("{} is not a size\n  hint: write it like 500MB or 2GiB", quote(size));
  return static_cast<std::uint64_t>(*bytes);
}

std::string printable(std::string_view raw) {
  std::string result;
  result.reserve(raw.size());
  while (!raw.empty()) {
    const std::string_view character = first_character(raw);
    raw.remove_prefix(character.size());
    if (const unsigned code = code_of(character); !is_control(code)) {
      result += character;
    } else {
      result += character.size() == 1 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
    }
  }
  return result;
}

std::string printable_message(std::string_view raw) {
  constexpr std::string_view kNextLine = "\n  ";
  std::string result;
  for (std::size_t end = 0; (end = raw.find(kNextLine)) != std::string_view::npos;) {
    result.append(printable(raw.substr(0, end))).append(kNextLine);
    raw.remove_prefix(end + kNextLine.size());
  }
  return result + printable(raw);
}

std::string quote(std::string_view raw) {
  constexpr std::size_t kLongest = 300;
  return '"' + printable(raw.substr(0, kLongest)) + (raw.size() > kLongest ? "...\"" : "\"");
}

std::string some_of(const std::vector<std::string>& names, std::size_t shown) {
  std::string result;
  for (std::size_t i = 0; i < std::min(shown, names.size()); ++i) result += (i ? ", " : "") + quote(names[i]);
  if (names.size() > shown) result += fmt::format(" and {} more", names.size() - shown);
  return result;
}

std::optional<std::string> closest(std::string_view typed, const std::vector<std::string>& names) {
  // How many characters the two share at their starts and ends.
  const auto likeness = [&](std::string_view name) {
    const auto front = std::ranges::mismatch(typed, name).in1 - typed.begin();
    const auto back = std::mismatch(typed.rbegin(), typed.rend(), name.rbegin(), name.rend()).first - typed.rbegin();
    return static_cast<std::size_t>(front + back);
  };
  const auto found = std::ranges::max_element(names, {}, likeness);
  return found == names.end() || 5 * likeness(*found) < 3 * typed.size() ? std::nullopt : std::optional(*found);
}

std::string count_of(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string human_size(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

std::string hex(std::string_view bytes) {
  std::string result;
  for (const char byte : bytes) result += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return result;
}

std::string random_token() {
  std::random_device device;
  return fmt::format("{:08x}", device());
}

}  // namespace tensorkeep
