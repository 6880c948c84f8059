#include "containers/protobuf_text.h"

#include <cctype>
#include <charconv>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view content) : all_(content), rest_(content) {
    if (rest_.starts_with("\xef\xbb\xbf")) rest_.remove_prefix(3);
  }

  /// Reads fields up to `closer`; '\0' stands for the end of the text.
  Value message(char closer, int depth) {
    if (depth > limits::kNesting) fail("the text nests deeper than the limit of {}", limits::kNesting);
    Value fields = Value::map();
    while (closer ? !accept(closer) : peek() != '\0' || !rest_.empty()) {
      const Value name = accept('[') ? extension_name() : word();
      accept(':');
      if (!accept('[')) {
        add(fields, name, value(depth));
      } else {
        for (; !accept(']'); accept(',')) add(fields, name, value(depth));
      }
      if (!accept(',')) accept(';');
    }
    return fields;
  }

 private:
  void add(const Value& fields, const Value& name, Value value) const {
    if (builds_) fields.add(name, std::move(value));
  }

  /// Reads from the start, keeping nothing, to see whether the whole is within the limits.
  void count_all() const {
    Parser counter(all_);
    counter.builds_ = false;
    counter.message('\0', 0);
  }

  Value value(int depth) {
    if (++count_ > limits::kValues) fail("the text holds more than the limit of {} values", limits::kValues);
    if (builds_ && count_ == limits::kValuesBeforeCounting && all_.size() > 2 * limits::kValues) count_all();
    if (accept('{')) return message('}', depth + 1);
    if (accept('<')) return message('>', depth + 1);
    if (peek() != '"' && peek() != '\'') return word();
    std::string content;
    while (peek() == '"' || peek() == '\'') {
      const char closer = next();
      for (char c = 0; (c = next()) != closer;) {
        if (c == '\n') expected("a closing quote");
        c == '\\' ? unescape(content) : content.push_back(c);
      }
    }
    return Value::bytes(std::move(content));
  }

  void unescape(std::string& out) {
    const bool is_hex = rest_.starts_with('x');
    const std::string_view digits = rest_.substr(is_hex, is_hex ? 2 : 3);
    unsigned code = 0;
    const char* stop = std::from_chars(digits.data(), digits.data() + digits.size(), code, is_hex ? 16 : 8).ptr;
    if (stop != digits.data()) {
      out += static_cast<char>(code);
      rest_.remove_prefix(stop - rest_.data());
      return;
    }
    constexpr std::string_view kLetters = "abfnrtv\\'\"?";
    const std::size_t letter = kLetters.find(next());
    if (letter == std::string_view::npos) expected("a known escape after the backslash");
    out += "\a\b\f\n\r\t\v\\'\"?"[letter];
  }

  std::string_view word() {
    peek();
    const auto end = std::ranges::find_if_not(
        rest_, [](unsigned char c) { return std::isalnum(c) || contains("_.+-/", std::string(1, c)); });
    const std::string_view found(rest_.begin(), end);
    if (found.empty()) expected("a name or a value");
    rest_.remove_prefix(found.size());
    return found;
  }

  std::string_view extension_name() {
    const std::string_view name = word();
    if (!accept(']')) expected("]");
    return name;
  }

  /// Skips spaces and comments.
  char peek() {
    while (!rest_.empty() && (std::isspace(static_cast<unsigned char>(rest_[0])) || rest_[0] == '#')) {
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    return rest_.empty() ? '\0' : rest_[0];
  }

  bool accept(char wanted) { return peek() == wanted && next() == wanted; }

  char next() {
    if (rest_.empty()) expected("more text");
    const char c = rest_[0];
    rest_.remove_prefix(1);
    return c;
  }

  [[noreturn]] void expected(std::string_view what) const {
    damaged("line {}: expected {}", 1 + std::count(all_.begin(), all_.end() - rest_.size(), '\n'), what);
  }

  std::string_view all_;
  std::string_view rest_;
  bool builds_ = true;
  std::uint64_t count_ = 0;
};

std::int64_t integer_from(const std::string& spelled, const Schema& schema) {
  if (const auto number = parse_int(spelled)) return *number;
  if (const std::string word = lower(spelled); word == "true" || word == "false") return word == "true";
  if (const auto number = schema.enumerator(spelled)) return *number;
  std::uint64_t large = 0;
  const char* end = spelled.data() + spelled.size();
  if (std::from_chars(spelled.data(), end, large).ptr != end)
    damaged("{} is not a known number or name", quote(spelled));
  return static_cast<std::int64_t>(large);
}

double float_from(std::string_view spelled) {
  if (spelled.ends_with('f') && !spelled.ends_with("inf")) spelled.remove_suffix(1);
  const auto number = parse_double(spelled);
  if (!number) damaged("{} is not a number", quote(spelled));
  return *number;
}

}  // namespace

Value parse_protobuf_text(std::string_view content) { return Parser(content).message('\0', 0); }

std::string protobuf_quoted(std::string_view raw) {
  std::string result = "\"";
  for (const char c : raw) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') result += '\\';
    result += byte < 0x20 ? text("\\{:03o}", byte) : std::string(1, c);
  }
  return result + '"';
}

Message to_message(const Value& parsed, std::string_view type, const Schema& schema) {
  Message message;
  for (const auto& [key, value] : parsed.entries()) {
    const std::string& name = key.str();
    const auto spec =
        std::ranges::find_if(schema.fields, [&](const FieldSpec& f) { return f.name == name && f.message == type; });
    if (spec == schema.fields.end()) continue;
    if (spec->type == "int") {
      message.add_integer(spec->number, integer_from(value.str(), schema));
    } else if (spec->type == "float") {
      message.add({spec->number, Message::Wire::kFixed32,
                   std::bit_cast<std::uint32_t>(static_cast<float>(float_from(value.str())))});
    } else if (spec->type == "double") {
      message.add({spec->number, Message::Wire::kFixed64, std::bit_cast<std::uint64_t>(float_from(value.str()))});
    } else if (spec->type == "string") {
      message.add_string(spec->number, value.str());
    } else {
      message.add_string(spec->number, to_message(value, spec->type, schema).to_string());
    }
  }
  return message;
}

}  // namespace tensorkeep
