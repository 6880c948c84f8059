#include "frontend/cli/parse.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

using Given = std::map<std::string, std::vector<std::string>>;

bool looks_like_duration(const std::string& word) {
  return Pattern(R"([\d.]+\s*[A-Za-z]{0,3}$)").match(word).has_value();
}

/// "-", "-1" and "- so it goes" are values.
bool looks_like_option(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && (word[1] == '-' || std::isalpha(static_cast<unsigned char>(word[1])));
}

class WordParser {
 public:
  WordParser(const Command& command, std::span<const std::string> words) : command_(command), rest_(words) {}

  std::optional<Given> parse() {
    std::vector<std::string> values;
    for (bool only_values = false; !rest_.empty();) {
      const std::string& word = take();
      if (only_values || !looks_like_option(word)) {
        values.push_back(word);
      } else if (word == "--help" || word == "-h") {
        return std::nullopt;
      } else if (word == "--") {
        only_values = true;
      } else {
        word.starts_with("--") ? read_long(word) : read_short(word);
      }
    }
    give_to_positionals(values);
    for (const Option& option : command_.options) {
      if (option.is_required() && !given_.contains(option.key())) refuse(text("{} is required", option.key()));
    }
    return std::move(given_);
  }

 private:
  using Arity = Option::Arity;

  [[noreturn]] void refuse(const std::string& cause) const {
    fail("{}\n  hint: see `tensorkeep {} --help`", cause, command_.name);
  }

  const std::string& take() { return std::exchange(rest_, rest_.subspan(1)).front(); }

  const Option* find(std::string_view name) const {
    const auto found = std::ranges::find_if(command_.options, [&](const Option& option) {
      return !option.is_positional() && std::ranges::count(split(option.names, ','), name) > 0;
    });
    return found == command_.options.end() ? nullptr : &*found;
  }

  const Option& named(std::string_view name) const {
    if (const Option* option = find(name)) return *option;
    std::vector<std::string> known;
    for (const Option& option : command_.options) {
      if (!option.is_positional()) known.push_back(option.key());
    }
    refuse_unknown("option", name, known, command_.name + " ");
  }

  void read_long(const std::string& word) {
    const std::size_t equals = word.find('=');
    read(named(word.substr(0, equals)),
         equals == std::string::npos ? std::nullopt : std::optional(word.substr(equals + 1)));
  }

  /// "-f", "-n5", or "-fo OUT".
  void read_short(const std::string& word) {
    const Option& option = named(word.substr(0, 2));
    const std::string more = word.substr(2);
    if (more.empty() || option.arity != Arity::kFlag)
      return read(option, more.empty() ? std::nullopt : std::optional(more));
    read(option, std::nullopt);
    read_short("-" + more);
  }

  void read(const Option& option, const std::optional<std::string>& attached) {
    std::vector<std::string>& values = given_[option.key()];
    if (option.arity == Arity::kFlag) {
      if (attached) refuse(text("{} takes no value", option.key()));
      return;
    }
    if (!values.empty() && option.arity != Arity::kRepeated) refuse(text("{} is given twice", option.key()));
    // A shell leaves the "~" in "--like=~/base" alone.
    if (attached) return values.push_back(option.takes_path() ? with_home(*attached) : *attached);
    // An optional value is a duration, so "--wait RUN" has none.
    if (option.arity == Arity::kOneOrNone)
      return values.push_back(!rest_.empty() && looks_like_duration(rest_.front()) ? take() : "");
    if (rest_.empty() || find(rest_.front()))
      refuse(text("{} needs a value: {}\n  {}", option.key(), option.value_name, option.help));
    values.push_back(take());
  }

  void give_to_positionals(const std::vector<std::string>& values) {
    auto next = values.begin();
    for (const Option& option : command_.options) {
      if (!option.is_positional() || next == values.end()) continue;
      const auto end = option.takes_many() ? values.end() : next + 1;
      given_[option.key()].assign(std::exchange(next, end), end);
    }
    if (next != values.end()) refuse(text("{} is one argument too many", quote(*next)));
  }

  const Command& command_;
  std::span<const std::string> rest_;
  Given given_;
};

}  // namespace

std::optional<Given> parse_words(const Command& command, std::span<const std::string> words) {
  return WordParser(command, words).parse();
}

void refuse_unknown(std::string_view kind, std::string_view word, const std::vector<std::string>& known,
                    std::string_view command) {
  const auto near = closest(word, known);
  fail("there is no {} {}\n  hint: {}`tensorkeep {}--help` lists them", kind, quote(word),
       near ? text("did you mean {}? ", *near) : "", command);
}

}  // namespace tensorkeep::cli
