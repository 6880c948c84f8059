#include "inference/search/unicode.h"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>

namespace tensorkeep {
namespace {

const utf8proc_uint8_t* units_in(std::string_view utf8) {
  return reinterpret_cast<const utf8proc_uint8_t*>(&*utf8.begin());
}

std::string mapped(std::string_view utf8, utf8proc_option_t form, utf8proc_custom_func convert) {
  utf8proc_uint8_t* result = nullptr;
  const auto size =
      utf8.empty() ? -1 : utf8proc_map_custom(units_in(utf8), std::ssize(utf8), &result, form, convert, nullptr);
  const std::unique_ptr<void, decltype(&std::free)> owner(result, std::free);
  return size < 0 ? std::string(utf8) : std::string(reinterpret_cast<const char*>(result), size);
}

}  // namespace

std::int32_t code_point(std::string_view character) {
  utf8proc_int32_t code = 0;
  return !character.empty() &&
                 utf8proc_iterate(units_in(character), std::ssize(character), &code) == std::ssize(character)
             ? code
             : 0;
}

std::optional<std::string> character_of(std::int64_t code) {
  if (code < 0 || code > INT32_MAX || !utf8proc_codepoint_valid(static_cast<utf8proc_int32_t>(code)))
    return std::nullopt;
  std::string bytes(4, '\0');
  bytes.resize(
      utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), reinterpret_cast<utf8proc_uint8_t*>(bytes.data())));
  return bytes;
}

std::string only_utf8(std::string_view bytes) {
  std::string valid;
  while (!bytes.empty()) {
    utf8proc_int32_t code = 0;
    const auto size = utf8proc_iterate(units_in(bytes), std::ssize(bytes), &code);
    if (size > 0) valid += bytes.substr(0, size);
    bytes.remove_prefix(size > 0 ? size : 1);
  }
  return valid;
}

bool is_alphanumeric(std::string_view character) {
  const char kind = utf8proc_category_string(code_point(character))[0];
  return kind == 'L' || kind == 'N';
}

std::string lower_case(std::string_view utf8) {
  return mapped(utf8, UTF8PROC_COMPOSE, [](utf8proc_int32_t code, void*) { return utf8proc_tolower(code); });
}

std::string upper_case(std::string_view utf8) {
  return mapped(utf8, UTF8PROC_COMPOSE, [](utf8proc_int32_t code, void*) { return utf8proc_toupper(code); });
}

std::string decomposed(std::string_view utf8) { return mapped(utf8, UTF8PROC_DECOMPOSE, nullptr); }

bool is_punctuation(std::string_view character) { return utf8proc_category_string(code_point(character))[0] == 'P'; }

bool is_unspaced(std::string_view character) {
  const utf8proc_int32_t code = code_point(character);
  return (code >= 0x3040 && code <= 0x9fff) || (code >= 0x20000 && code <= 0x323af);
}

}  // namespace tensorkeep
