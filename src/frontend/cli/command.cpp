#include "frontend/cli/command.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "frontend/cli/hand_over.h"
#include "frontend/cli/parse.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

Option with_arity(Option option, Option::Arity arity) {
  option.arity = arity;
  return option;
}

}  // namespace

bool Option::takes_path() const {
  constexpr std::array kNamesOfPaths = {"PATH", "FILE", "FOLDER", "DIR", "OUT", "RUN", "FST"};
  return std::ranges::find(kNamesOfPaths, value_name) != kNamesOfPaths.end();
}

Option positional(std::string name, std::string help) {
  return {std::move(name), Option::Arity::kOneRequired, "", std::move(help)};
}

Option positionals(std::string name, std::string help) {
  return {std::move(name), Option::Arity::kManyRequired, "", std::move(help)};
}

Option flag(std::string names, std::string help) {
  return {std::move(names), Option::Arity::kFlag, "", std::move(help)};
}

Option option(std::string names, std::string value_name, std::string help, std::vector<std::string> choices) {
  return {std::move(names), Option::Arity::kOne, std::move(value_name), std::move(help), std::move(choices)};
}

Option required(Option option) { return with_arity(std::move(option), Option::Arity::kOneRequired); }

Option optional(Option option) { return with_arity(std::move(option), Option::Arity::kMany); }

Option repeatable(Option option) { return with_arity(std::move(option), Option::Arity::kRepeated); }

Option value_optional(Option option) { return with_arity(std::move(option), Option::Arity::kOneOrNone); }

Options operator+(Options first, const Options& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<std::string> Arguments::all(const std::string& key) const {
  return has(key) ? given_.at(key) : std::vector<std::string>();
}

std::string Arguments::string(const std::string& key) const { return all(key).empty() ? "" : all(key).back(); }

std::optional<std::int64_t> Arguments::integer(const std::string& key, std::int64_t least) const {
  if (!has(key)) return std::nullopt;
  const auto value = parse_int(string(key));
  if (!value || *value < least) fail("{} takes a whole number of at least {}, not {}", key, least, quote(string(key)));
  return value;
}

std::optional<double> Arguments::number(const std::string& key) const {
  if (!has(key)) return std::nullopt;
  const auto value = parse_double(string(key));
  if (!value || !std::isfinite(*value) || *value < 0)
    fail("{} takes a number that is not negative, not {}", key, quote(string(key)));
  return value;
}

std::optional<double> Arguments::seconds(const std::string& key) const {
  if (!has(key)) return std::nullopt;
  return with_context(key, [&] { return parse_duration(string(key)); });
}

const Runtime& Arguments::runtime() const {
  if (!runtime_.load_model) throw NeedsPython();
  return runtime_;
}

constexpr std::array kGroups = {write_commands,  model_commands,  inspect_commands, run_commands,
                                upkeep_commands, speech_commands, text_commands,    completion_commands};

std::vector<Command> all_commands() {
  std::vector<Command> commands;
  for (const auto group : kGroups) std::ranges::move(group(), std::back_inserter(commands));
  return commands;
}

bool is_path_setting(std::string_view name) {
  const std::string key = "--" + replace_all(name, "_", "-");
  const auto fits = [&](const Option& option) {
    return option.takes_path() && std::ranges::count(split(option.names, ','), key) > 0;
  };
  return std::ranges::any_of(all_commands(),
                             [&](const Command& command) { return std::ranges::any_of(command.options, fits); });
}

Command command_named(std::string_view name) {
  std::vector<std::string> others;
  for (const auto group : kGroups) {
    for (Command& command : group()) {
      if (command.name == name) return std::move(command);
      others.push_back(command.name);
    }
  }
  refuse_unknown(name.starts_with('-') ? "option" : "command", name, others, "");
}

}  // namespace tensorkeep::cli
