#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <array>

#include "core/pattern.h"
#include "frontend/cli/command.h"
#include "frontend/cli/hand_over.h"
#include "frontend/cli/terminal.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

using Arity = Option::Arity;

CLI::Option* declare(CLI::App& app, const Option& option) {
  if (option.arity == Arity::kFlag) return app.add_flag(option.names, option.help);
  CLI::Option* declared = app.add_option(option.names, option.help)->type_name(option.value_name);
  if (option.arity == Arity::kOneRequired || option.arity == Arity::kManyRequired) declared->required();
  if (option.arity == Arity::kManyRequired || option.arity == Arity::kMany)
    declared->expected(1, -1)->allow_extra_args();
  if (option.arity == Arity::kOneOrNone) declared->expected(0, 1);
  if (option.arity == Arity::kRepeated) declared->take_all()->allow_extra_args(false);
  return declared;
}

bool looks_like_duration(const std::string& word) {
  return Pattern(R"([\d.]+\s*[A-Za-z]{0,3}$)").match(word).has_value();
}

/// CLI11 would read "[a,b]" as a list and "-1,2" as an option, so values are hidden from it behind a mark.
constexpr char kValueMark = '\x01';

template <class Items, class Name>
[[noreturn]] void refuse_unknown(std::string_view kind, std::string_view word, const Items& known, const Name& name_of,
                                 std::string_view command) {
  std::vector<std::string> names;
  names.reserve(known.size());
  for (const auto& item : known) names.push_back(std::invoke(name_of, item));
  const auto near = closest(word, names);
  fail("there is no {} {}\n  hint: {}`tensorkeep {}--help` lists them", kind, quote(word),
       near ? text("did you mean {}? ", *near) : "", command);
}

std::vector<std::string> marked_arguments(int argc, char** argv, const Command* command) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto find_option = [&](const std::string& word) {
    return std::ranges::find_if(command->options, [&](const Option& option) {
      return !option.is_positional() && std::ranges::count(split(option.names, ','), word) > 0;
    });
  };
  bool only_positionals = false;
  for (std::size_t i = 1; command && i < arguments.size(); ++i) {
    std::string& argument = arguments[i];
    if (only_positionals || !argument.starts_with('-')) {
      argument.insert(0, 1, kValueMark);
      continue;
    }
    only_positionals = argument == "--";
    const auto known = find_option(argument);
    const std::size_t equals = argument.find('=');
    const std::string key = argument.substr(0, equals);
    if (key.starts_with("--") && key != "--" && key != "--help" &&
        std::ranges::count(command->options, key, &Option::key) == 0)
      refuse_unknown("option", key, command->options, &Option::key, command->name + " ");
    if (equals != std::string::npos && key.starts_with("--")) argument.insert(equals + 1, 1, kValueMark);
    if (known == command->options.end() || known->arity == Arity::kFlag) continue;
    // An optional value is a duration, so "--wait RUN" has none.
    const bool has_value =
        i + 1 < arguments.size() && (known->arity != Arity::kOneOrNone || looks_like_duration(arguments[i + 1]));
    if (has_value && find_option(arguments[i + 1]) != command->options.end())
      fail("{} needs a value: {}", argument, known->value_name);
    if (has_value) arguments[++i].insert(0, 1, kValueMark);
    if (!has_value && known->arity == Arity::kOneOrNone) argument += {'=', kValueMark};
  }
  std::ranges::reverse(arguments);
  return arguments;
}

std::string unmarked(std::string_view value) { return replace_all(value, {&kValueMark, 1}, ""); }

/// Many sharded inputs are many open files.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, 1 << 20);
  setrlimit(RLIMIT_NOFILE, &limit);
}

int parse_and_run(int argc, char** argv, const Host& host) {
  const std::vector<Command> commands = commands_for(argc > 1 ? argv[1] : "");
  if (argc > 1 && argv[1] == std::string_view("help")) {
    std::string help = "--help";
    std::array<char*, 3> words{argv[0], argc > 2 ? argv[2] : help.data(), help.data()};
    return parse_and_run(argc > 2 ? 3 : 2, words.data(), host);
  }
  const auto named = std::ranges::find(commands, argc > 1 ? argv[1] : "", &Command::name);
  const Command* command = named == commands.end() ? nullptr : &*named;
  if (!command && argc > 1 && argv[1][0] != '-') refuse_unknown("command", argv[1], commands, &Command::name, "");

  CLI::App app("Find, average, convert and check model checkpoints, with no framework.", "tensorkeep");
  app.set_version_flag("--version", "tensorkeep " TENSORKEEP_VERSION);
  app.get_formatter()->column_width(command ? 30 : 16);
  std::map<std::string, CLI::Option*> declared;
  for (const Command& one : commands) {
    CLI::App* sub = app.add_subcommand(one.name, one.summary);
    if (&one != command) continue;
    sub->footer("Examples:\n  tensorkeep " + join(one.examples, "\n  tensorkeep "));
    for (const Option& option : one.options) declared[option.key()] = declare(*sub, option);
  }
  app.footer(
      "Example:\n  tensorkeep average RUN --best 5 -o model.safetensors\n\nExit status: 0 fine, 1 the answer is no, 2 "
      "trouble.");
  try {
    app.parse(marked_arguments(argc, argv, command));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    fail("{}\n  hint: see `tensorkeep {}--help`", unmarked(error.what()), command ? command->name + " " : "");
  }
  if (!command) {
    std::fputs(app.help().c_str(), stderr);
    return kTrouble;
  }
  std::map<std::string, std::vector<std::string>> given;
  for (const auto& [key, option] : declared) {
    for (const std::string& value : option->results()) given[key].push_back(unmarked(value));
    if (!host.runtime.load_model && given.contains(key) && std::ranges::any_of(given[key], is_url)) throw NeedsPython();
  }
  const Value settings = Value::map();
  for (const Option& option : command->options) {
    if (option.is_positional() || option.key() == "--json" || !given.contains(option.key())) continue;
    Value value = option.arity == Arity::kFlag ? Value(true) : Value(given[option.key()].back());
    if (option.arity == Arity::kRepeated) value = Value::list_of(given[option.key()]);
    settings.add(replace_all(option.key().substr(2), "-", "_"), value);
  }
  raise_file_limit();
  const Exit status = command->run(Arguments(std::move(given), settings, host.runtime), terminal_context());
  finish_output();
  return status;
}

}  // namespace

int run_command_line(int argc, char** argv, const Host& host) {
  try {
    return parse_and_run(argc, argv, host);
  } catch (const NeedsPython&) {
    hand_over_to_python(argv);
  } catch (const Interrupted& interrupted) {
    interrupted.die();
  } catch (const NotFoundError& error) {
    say(error.what());
    return kNo;
  } catch (const std::bad_alloc&) {
    say("out of memory");
  } catch (const std::exception& error) {
    say(host.describe(error));
  }
  return kTrouble;
}

}  // namespace tensorkeep::cli
