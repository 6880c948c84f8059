#include "containers/json.h"

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/limits.h"
#include "core/tree.h"
#include "io/lines.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Json = nlohmann::json;
using Kind = Value::Kind;

// Python's NaN and Infinity pass through the strict parser as this number, followed by a digit.
constexpr std::string_view kStandIn = "1.00000000e-9999";

std::string with_stand_ins(std::string_view json) {
  std::string result;
  bool in_string = false;
  for (std::size_t i = 0; i < json.size(); ++i) {
    const std::string_view rest = json.substr(i);
    if (!in_string && (rest.starts_with("NaN") || rest.starts_with("Infinity"))) {
      result.append(kStandIn) += rest[0] == 'N' ? '0' : '1';
      i += rest[0] == 'N' ? 2 : 7;
      continue;
    }
    result += json[i];
    if (json[i] == '"') in_string = !in_string;
    if (in_string && json[i] == '\\' && i + 1 < json.size()) result += json[++i];
  }
  return result;
}

class Builder final : public Json::json_sax_t {
 public:
  Value result;

  bool null() override { return add({}); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(std::int64_t number) override { return add(number); }
  bool number_unsigned(std::uint64_t number) override {
    return add(number > INT64_MAX ? Value(static_cast<double>(number)) : Value(number));
  }
  bool number_float(double number, const std::string& spelled) override {
    if (!contains(spelled, kStandIn)) return add(number);
    return add(spelled.back() == '0' ? std::nan("") : std::copysign(HUGE_VAL, number));
  }
  bool string(std::string& content) override { return add(shared(content)); }
  bool binary(Json::binary_t& /*bytes*/) override { return false; }
  bool key(std::string& name) override {
    open_.back().add(shared(name), {});
    return true;
  }
  bool start_object(std::size_t /*size*/) override {
    const Value map = Value::map();
    map.node().entries.reserve(last_map_size_);
    return open(map);
  }
  bool start_array(std::size_t /*size*/) override { return open(Value::list()); }
  bool end_object() override {
    last_map_size_ = std::min<std::size_t>(open_.back().entries().size(), 8);
    return end_array();
  }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    damaged("invalid JSON: {}", printable(message.substr(message.find(']') + 2, 200)));
  }

 private:
  /// Large documents are lists of like records, whose time goes into allocating. So repeated strings are shared.
  const Value& shared(const std::string& content) {
    Value& recent = recent_strings_[std::hash<std::string>()(content) % recent_strings_.size()];
    if (recent.is_null() || recent.str() != content) recent = content;
    return recent;
  }

  bool add(Value value) {
    if (++count_ > limits::kValues) fail("the JSON holds more than the limit of {} values", limits::kValues);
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
    if (open_.size() >= limits::kNesting) fail("the JSON nests deeper than the limit of {}", limits::kNesting);
    add(container);
    open_.push_back(container);
    return true;
  }

  std::vector<Value> open_;
  std::uint64_t count_ = 0;
  std::size_t last_map_size_ = 0;
  std::array<Value, 256> recent_strings_;
};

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
    if (std::isfinite(number) || !style_.python_floats) {
      out += Json(number).dump();
    } else if (std::isnan(number)) {
      out += "NaN";
    } else {
      out += number < 0 ? "-Infinity" : "Infinity";
    }
  }

  void print_string(const std::string& content) {
    if (std::ranges::all_of(content, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; })) {
      ((out += '"') += content) += '"';
      return;
    }
    out += Json(content).dump(-1, ' ', style_.ascii, Json::error_handler_t::replace);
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
  refuse_utf16(json);
  Builder builder;
  const bool lenient = contains(json, "NaN") || contains(json, "Infinity");
  const std::string strict = lenient ? with_stand_ins(json) : "";
  Json::sax_parse(lenient ? std::string_view(strict) : json, &builder);
  return builder.result;
}

void check_json(std::string_view json) {
  if (!Json::accept(json)) parse_json(json);
}

std::string to_json(const Value& value, const JsonStyle& style) {
  Printer printer(style);
  printer.print(value, 0);
  return std::move(printer.out);
}

bool is_utf8(std::string_view bytes) {
  try {
    return !Json(bytes).dump().empty();
  } catch (const Json::type_error&) {
    return false;
  }
}

}  // namespace tensorkeep
