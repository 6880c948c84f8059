#include "containers/json.h"

// RapidJSON 1.1.0 adds to a null pointer to learn that its stack is empty, which would stop the fuzzers.
#if defined(__clang__)
#pragma clang attribute push(__attribute__((no_sanitize("pointer-overflow"))), apply_to = function)
#endif
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>
#if defined(__clang__)
#pragma clang attribute pop
#endif
#include <utf8proc.h>

#include <array>
#include <charconv>
#include <cmath>

#include "core/limits.h"
#include "core/tree.h"
#include "io/lines.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

// NOLINTBEGIN(readability-identifier-naming,bugprone-derived-method-shadowing-base-method): RapidJSON names these.

/// Keeps nothing, but refuses what Python would not write, and what nests too deeply.
class JsonChecker : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, JsonChecker> {
 public:
  /// RapidJSON takes more than Python writes, such as "Inf" and "NaN.5".
  static bool RawNumber(const char* digits, std::size_t size, bool /*copy*/) {
    const std::string_view spelled = std::string_view(digits, size).substr(digits[0] == '-' ? 1 : 0);
    return spelled[0] <= '9' || spelled == "NaN" || spelled == "Infinity";
  }
  /// Its older versions turn the escape of half a surrogate pair into bytes that start so, and are not UTF-8.
  static bool Key(const char* name, std::size_t size, bool /*copy*/) {
    return !std::memchr(name, '\xed', size) || is_utf8({name, size});
  }
  static bool String(const char* content, std::size_t size, bool copy) { return Key(content, size, copy); }
  bool StartArray() {
    if (++depth_ > limits::kNesting) fail("the JSON nests deeper than the limit of {}", limits::kNesting);
    return true;
  }
  bool StartObject() { return StartArray(); }
  bool EndArray(std::size_t /*count*/) { return depth_-- > 0; }
  bool EndObject(std::size_t count) { return EndArray(count); }
  std::size_t depth() const { return depth_; }

 private:
  std::size_t depth_ = 0;
};

/// Keeps nothing, but refuses more values than may be built.
class JsonCounter : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, JsonCounter> {
 public:
  explicit JsonCounter(std::string_view ignored_key = {}) : ignored_key_(ignored_key) {}

  std::uint64_t outermost_keys = 0;

  /// Every value that has no method of its own.
  bool Default() {
    if (++values_ > limits::kValues) fail("the JSON holds more than the limit of {} values", limits::kValues);
    return true;
  }
  bool Key(const char* name, std::size_t size, bool /*copy*/) {
    if (checker_.depth() == 1 && std::string_view(name, size) != ignored_key_) ++outermost_keys;
    return true;
  }
  bool StartArray() { return Default() && checker_.StartArray(); }
  bool StartObject() { return StartArray(); }
  bool EndArray(std::size_t count) { return checker_.EndArray(count); }
  bool EndObject(std::size_t count) { return EndArray(count); }

 private:
  JsonChecker checker_;
  std::string_view ignored_key_;
  std::uint64_t values_ = 0;
};

class JsonBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, JsonBuilder> {
 public:
  Value result;

  bool Null() { return add({}); }
  bool Bool(bool flag) { return add(flag); }
  /// RapidJSON's own conversion does not always round rightly.
  bool RawNumber(const char* digits, std::size_t size, bool copy) {
    if (!JsonChecker::RawNumber(digits, size, copy)) return false;
    if (const auto whole = parse_int({digits, size})) return add(*whole);
    double number = 0;
    const std::errc error = std::from_chars(digits, digits + size, number).ec;
    // Too near to zero, or too far from it.
    if (error == std::errc::result_out_of_range) number = std::strtod(std::string(digits, size).c_str(), nullptr);
    return add(number);
  }
  bool String(const char* content, std::size_t size, bool copy) {
    return JsonChecker::String(content, size, copy) && add(shared({content, size}));
  }
  bool Key(const char* name, std::size_t size, bool copy) {
    open_.back().add(shared({name, size}), {});
    return JsonChecker::Key(name, size, copy);
  }
  bool StartObject() {
    const Value map = Value::map();
    map.node().entries.reserve(last_map_size_);
    return open(map);
  }
  bool StartArray() { return open(Value::list()); }
  bool EndObject(std::size_t count) {
    last_map_size_ = std::min<std::size_t>(count, 8);
    return EndArray(count);
  }
  bool EndArray(std::size_t count) {
    open_.pop_back();
    return checker_.EndArray(count);
  }

 private:
  /// Large documents are lists of like records, whose time goes into allocating. So repeated strings are shared.
  const Value& shared(std::string_view content) {
    Value& recent = recent_strings_[std::hash<std::string_view>()(content) % recent_strings_.size()];
    if (recent.is_null() || recent.str() != content) recent = std::string(content);
    return recent;
  }

  bool add(Value value) {
    if (open_.empty()) {
      result = std::move(value);
    } else if (open_.back().is(Kind::kList)) {
      open_.back().push_back(std::move(value));
    } else {
      open_.back().node().entries.back().second = std::move(value);
    }
    return true;
  }

  bool open(const Value& container) {
    checker_.StartArray();
    add(container);
    open_.push_back(container);
    return true;
  }

  JsonChecker checker_;
  std::vector<Value> open_;
  std::size_t last_map_size_ = 0;
  std::array<Value, 256> recent_strings_;
};

// NOLINTEND(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)

template <class Handler>
void read_json(std::string_view json, Handler& handler) {
  refuse_utf16(json);
  if (json.starts_with("\xef\xbb\xbf")) json.remove_prefix(3);
  if (!is_utf8(json)) damaged("invalid JSON: it is not UTF-8");
  rapidjson::MemoryStream in(json.data(), json.size());
  constexpr unsigned kFlags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag;
  const rapidjson::ParseResult parsed = rapidjson::Reader().Parse<kFlags>(in, handler);
  if (!parsed.IsError()) return;
  const std::string_view before = json.substr(0, parsed.Offset());
  const bool is_our_refusal = parsed.Code() == rapidjson::kParseErrorTermination;
  const auto code = is_our_refusal ? rapidjson::kParseErrorValueInvalid : parsed.Code();
  damaged("invalid JSON at line {}, column {}: {}", std::ranges::count(before, '\n') + 1,
          before.size() - before.rfind('\n'),
          parsed.Offset() >= json.size() ? "It ends too soon." : rapidjson::GetParseError_En(code));
}

/// The code point at the start of `bytes`, and its size. That is not positive if they are not UTF-8.
std::pair<std::int32_t, std::ptrdiff_t> first_code_point(std::string_view bytes) {
  std::int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(&bytes[0]), std::ssize(bytes), &code);
  return {code, size};
}

std::string json_escape(std::int32_t code) {
  constexpr std::string_view kPlain = "\"\\\b\f\n\r\t";
  constexpr std::string_view kEscaped = "\"\\bfnrt";
  const std::size_t usual = code < 0x80 ? kPlain.find(static_cast<char>(code)) : std::string_view::npos;
  if (usual != std::string_view::npos) return {'\\', kEscaped[usual]};
  if (code <= 0xffff) return text("\\u{:04x}", code);
  return json_escape(0xd800 + ((code - 0x10000) >> 10)) + json_escape(0xdc00 + (code & 0x3ff));
}

class Printer {
 public:
  explicit Printer(const JsonStyle& style) : style_(style) {}

  std::string out;

  void print(const Value& given, int depth) {
    const Value& value = given.plain();
    switch (value.kind()) {
      case Kind::kNull: out += "null"; break;
      case Kind::kBool: out += value.truthy() ? "true" : "false"; break;
      case Kind::kInt: out += std::to_string(value.integer()); break;
      case Kind::kFloat: print_float(value.number()); break;
      case Kind::kString: print_string(value.str()); break;
      case Kind::kBytes: print_string(text("<{}>", count_of(value.str().size(), "byte"))); break;
      case Kind::kBigInt: print_string("0x" + hex(std::string(value.str().rbegin(), value.str().rend()))); break;
      case Kind::kClass: print_string(text("<class {}>", value.class_name())); break;
      case Kind::kBackReference: print_string("<cycle>"); break;
      case Kind::kTensor: print_string(text("<tensor {}>", value.str())); break;
      case Kind::kObject: print(described(value), depth); break;
      case Kind::kList:
      case Kind::kTuple:
        print_each("[]", value.items().size(), depth, [&](std::size_t i) { print(value.items()[i], depth + 1); });
        break;
      case Kind::kMap:
        print_each("{}", value.entries().size(), depth, [&](std::size_t i) {
          const auto& [key, child] = value.entries()[i];
          print_string(key.is(Kind::kString) ? key.str() : key_text(key, i));
          out += style_.indent ? ": " : ":";
          print(child, depth + 1);
        });
        break;
    }
  }

 private:
  static Value described(const Value& object) {
    Value result = Value::map({{"<opaque>", object.class_name()}});
    if (const Value::Instance* built = object.instance()) {
      if (built->arguments.has_node() && !built->arguments.items().empty()) result.add("args", built->arguments);
      if (!built->state.is_null()) result.add("state", built->state);
    }
    if (!object.items().empty()) result.add("items", Value::list(object.items()));
    for (const auto& [key, child] : object.entries()) result.add(key, child);
    return result;
  }

  void print_float(double number) {
    if (std::isfinite(number)) {
      const std::string digits = text("{}", number);
      out += digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
    } else if (!style_.python_floats) {
      out += "null";
    } else if (std::isnan(number)) {
      out += "NaN";
    } else {
      out += number < 0 ? "-Infinity" : "Infinity";
    }
  }

  void print_string(std::string_view content) {
    out += '"';
    while (!content.empty()) {
      const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
      const std::size_t plain = std::ranges::find_if_not(content, is_plain) - content.begin();
      out += content.substr(0, plain);
      content.remove_prefix(plain);
      if (!content.empty()) content.remove_prefix(print_special(content));
    }
    out += '"';
  }

  /// Prints the first character, and returns its size.
  std::size_t print_special(std::string_view content) {
    const auto [code, size] = first_code_point(content);
    if (size <= 0) {
      print_special("\ufffd");
      return 1;
    }
    const std::string_view character = content.substr(0, size);
    const bool is_escaped = style_.ascii || code < 0x7f || (style_.for_terminal && printable(character) != character);
    out += is_escaped ? json_escape(code) : std::string(character);
    return size;
  }

  template <class PrintOne>
  void print_each(std::string_view brackets, std::size_t count, int depth, const PrintOne& print_one) {
    const auto new_line = [&](int level) {
      if (style_.indent) (out += '\n').append(static_cast<std::size_t>(level) * style_.indent, ' ');
    };
    out += brackets[0];
    for (std::size_t i = 0; i < count; ++i) {
      if (i > 0) out += ',';
      new_line(depth + 1);
      print_one(i);
    }
    if (count > 0) new_line(depth);
    out += brackets[1];
  }

  JsonStyle style_;
};

}  // namespace

Value parse_json(std::string_view json) {
  // Each value but the last takes two bytes at least.
  if (json.size() > 2 * limits::kValues) {
    JsonCounter counter;
    read_json(json, counter);
  }
  JsonBuilder builder;
  read_json(json, builder);
  return builder.result;
}

void check_json(std::string_view json) {
  JsonChecker checker;
  read_json(json, checker);
}

std::uint64_t count_json_keys(std::string_view json, std::string_view ignored) {
  JsonCounter counter(ignored);
  read_json(json, counter);
  return counter.outermost_keys;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  Printer printer(style);
  printer.print(value, 0);
  return std::move(printer.out);
}

bool is_utf8(std::string_view bytes) {
  constexpr std::uint64_t kHighBits = 0x8080'8080'8080'8080;
  while (!bytes.empty()) {
    const bool starts_as_ascii = bytes.size() >= 8 && (load<std::uint64_t>(bytes.data()) & kHighBits) == 0;
    const std::ptrdiff_t size = starts_as_ascii ? 8 : first_code_point(bytes).second;
    if (size <= 0) return false;
    bytes.remove_prefix(size);
  }
  return true;
}

}  // namespace tensorkeep
