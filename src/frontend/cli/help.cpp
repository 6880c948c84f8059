#include "frontend/cli/help.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

std::string help_row(const std::string& term, std::string_view meaning, std::size_t width) {
  if (term.size() >= width) return text("  {}\n  {:{}}{}\n", term, "", width, meaning);
  return text("  {:{}}{}\n", term, width, meaning);
}

/// "RUN", "[OUT]" or "PATH...".
std::string usage_of(const Option& positional) {
  const std::string words = positional.names + (positional.takes_many() ? "..." : "");
  return positional.is_required() ? words : text("[{}]", words);
}

/// "-o,--output OUT" or "--wait [TIME]".
std::string term_for(const Option& option) {
  if (option.arity == Option::Arity::kFlag) return option.names;
  if (option.arity == Option::Arity::kOneOrNone) return text("{} [{}]", option.names, option.value_name);
  return text("{} {}{}", option.names, option.value_name, option.arity == Option::Arity::kRepeated ? " ..." : "");
}

}  // namespace

std::string general_help() {
  constexpr std::size_t kWidth = 14;
  std::string commands;
  for (const Command& command : all_commands()) commands += help_row(command.name, command.summary, kWidth);
  return text(
      "Find, average, convert and check model checkpoints, with no framework.\n"
      "Usage: tensorkeep COMMAND [OPTIONS]\n\nCommands:\n{}\nOptions:\n{}{}\n"
      "Example:\n  tensorkeep average RUN --best 5 -o model.safetensors\n\n"
      "Exit status: 0 fine, 1 the answer is no, 2 trouble.\n",
      commands, help_row("-h,--help", "Print this; after a command, print its options", kWidth),
      help_row("--version", "Print the version", kWidth));
}

std::string help_for(const Command& command) {
  constexpr std::size_t kWidth = 28;
  std::string usage = text("tensorkeep {} [OPTIONS]", command.name);
  std::string arguments;
  std::string options = help_row("-h,--help", "Print this", kWidth);
  for (const Option& option : command.options) {
    if (option.is_positional() || option.is_required())
      usage += " " + (option.is_positional() ? usage_of(option)
                                             : text("{} {}", split(option.names, ',')[0], option.value_name));
    if (option.is_positional()) {
      arguments += help_row(usage_of(option), option.help, kWidth);
    } else {
      options += help_row(term_for(option), option.help, kWidth);
    }
  }
  return text("{}\nUsage: {}\n\nArguments:\n{}\nOptions:\n{}\nExamples:\n  tensorkeep {}\n", command.summary, usage,
              arguments, options, join(command.examples, "\n  tensorkeep "));
}

}  // namespace tensorkeep::cli
