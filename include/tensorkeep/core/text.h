#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/error.h"

namespace tensorkeep {

/// Out of line, so that only one source file compiles the formatting engine.
std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
#if FMT_VERSION >= 100000
  const fmt::string_view spelled = pattern.get();
#else
  const fmt::string_view spelled = pattern;
#endif
  return format_arguments(spelled, fmt::make_format_args(arguments...));
}

template <class Exception = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw Exception(text<Args...>(pattern, arguments...));
}

template <class... Args>
[[noreturn]] void damaged(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw DamagedError(text<Args...>(pattern, arguments...));
}

std::vector<std::string_view> split(std::string_view whole, char separator);
/// Of an error's message, that is the cause without the hints.
std::string first_line_of(std::string_view lines);
std::string join(const std::vector<std::string>& parts, std::string_view separator);
std::string_view trim(std::string_view padded);
std::string lower(std::string_view ascii);
std::string replace_all(std::string_view whole, std::string_view from, std::string_view to);

/// The parts between spaces and tabs.
std::vector<std::string_view> words_of(std::string_view line);
/// The UTF-8 characters.
std::vector<std::string_view> characters_of(std::string_view utf8);

inline bool contains(std::string_view whole, std::string_view part) {
  return whole.find(part) != std::string_view::npos;
}

/// The whole text as a number, or nothing. parse_double also takes "nan" and "inf".
std::optional<std::int64_t> parse_int(std::string_view digits);
std::optional<double> parse_double(std::string_view digits);

/// "90", "30s", "5m", "2h" or "1d", in seconds.
double parse_duration(std::string_view duration);
/// "4096", "500MB" or "2GiB", in bytes.
std::uint64_t parse_size(std::string_view size);

/// Spells out control characters (C0, DEL, C1, and those that override the direction of writing), so that a file's text
/// cannot steer a terminal. Doing it twice changes nothing more.
std::string printable(std::string_view raw);
/// printable() for an error or a note, which may go on in indented lines, such as "  hint: ...".
std::string printable_message(std::string_view raw);
/// printable(), in double quotes.
std::string quote(std::string_view raw);
/// The first few names, quoted, and how many more there are.
std::string some_of(const std::vector<std::string>& names, std::size_t shown = 3);
/// The name that `typed` is most likely a slip for, if any is near.
std::optional<std::string> closest(std::string_view typed, const std::vector<std::string>& names);
/// "1 tensor", "2 tensors".
std::string count_of(std::uint64_t count, std::string_view noun);
/// "48.2 MiB".
std::string human_size(std::uint64_t bytes);
std::string hex(std::string_view bytes);
/// Random hexadecimal digits, for names that must be unique among processes and machines.
std::string random_token();

}  // namespace tensorkeep
