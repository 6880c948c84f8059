#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/inference/networks/runtime.h"
#include "tensorkeep/io/file_system.h"

// Commands are data, so that one table feeds the parser, the help and the shell completions.

namespace tensorkeep::cli {

enum Exit : std::uint8_t { kFine = 0, kNo = 1, kTrouble = 2 };

struct Option {
  enum class Arity : std::uint8_t { kFlag, kOne, kOneRequired, kOneOrNone, kRepeated, kMany, kManyRequired };

  /// "--long", "-s,--long", or a positional's name in capitals.
  std::string names;
  Arity arity;
  std::string value_name;
  std::string help;
  /// For completion.
  std::vector<std::string> choices;

  bool is_positional() const { return !names.starts_with('-'); }
  bool is_required() const { return arity == Arity::kOneRequired || arity == Arity::kManyRequired; }
  bool takes_many() const { return arity == Arity::kMany || arity == Arity::kManyRequired; }
  /// Going by `value_name`.
  bool takes_path() const;
  /// What Arguments calls it: "--long" or "PATH".
  std::string key() const { return names.substr(names.rfind(',') + 1); }
};

Option positional(std::string name, std::string help);
Option positionals(std::string name, std::string help);
Option flag(std::string names, std::string help);
Option option(std::string names, std::string value_name, std::string help, std::vector<std::string> choices = {});
Option required(Option option);
/// For positionals().
Option optional(Option option);
Option repeatable(Option option);
Option value_optional(Option option);

using Options = std::vector<Option>;
Options operator+(Options first, const Options& second);

/// What the user typed. The typed accessors throw Error, naming the option.
class Arguments {
 public:
  Arguments(std::map<std::string, std::vector<std::string>> given, Value settings, Runtime runtime)
      : given_(std::move(given)), settings_(std::move(settings)), runtime_(std::move(runtime)) {}

  /// In the native program, which has none, this makes the command start again in Python. Ask before doing anything.
  const Runtime& runtime() const;
  /// The options but --json, as Settings takes them.
  const Value& settings() const { return settings_; }

  bool has(const std::string& key) const { return given_.contains(key); }
  std::vector<std::string> all(const std::string& key) const;
  /// Empty if it was not given.
  std::string string(const std::string& key) const;
  std::optional<std::int64_t> integer(const std::string& key, std::int64_t least = 0) const;
  std::optional<double> number(const std::string& key) const;
  std::optional<double> seconds(const std::string& key) const;

 private:
  std::map<std::string, std::vector<std::string>> given_;
  Value settings_;
  Runtime runtime_;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<std::string> examples;
  Options options;
  Exit (*run)(const Arguments&, const Context&);
};

std::vector<Command> inspect_commands();
std::vector<Command> write_commands();
std::vector<Command> run_commands();
std::vector<Command> upkeep_commands();
std::vector<Command> model_commands();
std::vector<Command> speech_commands();
std::vector<Command> text_commands();
std::vector<Command> completion_commands();
std::vector<Command> all_commands();
/// Whether some command's option of this name, such as "check_inputs", takes a path.
bool is_path_setting(std::string_view name);
/// Without the cost of making all the others. Throws Error if there is none.
Command command_named(std::string_view name);

/// What the process that the commands run in adds to them.
struct Host {
  Runtime runtime;
  std::function<std::string(const std::exception&)> describe = &std::exception::what;
};

/// Parses, runs and reports. Returns the exit status.
int run_command_line(int argc, char** argv, const Host& host = {});

}  // namespace tensorkeep::cli
