#include "frontend/cli/command.h"
#include "frontend/cli/terminal.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

std::string single_quoted(std::string_view raw) { return "'" + replace_all(raw, "'", "'\\''") + "'"; }

std::string bash_script(const std::vector<Command>& commands) {
  std::vector<std::string> names;
  std::string cases;
  for (const Command& command : commands) {
    names.push_back(command.name);
    std::string flags = "--help";
    for (const Option& option : command.options) {
      if (!option.is_positional()) flags += " " + replace_all(option.names, ",", " ");
      if (option.choices.empty()) continue;
      cases += text("    {}:{}:*) words='{}' ;;\n", command.name, option.is_positional() ? command.name : option.key(),
                    join(option.choices, " "));
    }
    cases += text("    {}:*:-*) words='{}' ;;\n", command.name, flags);
  }
  return text(R"script(_tensorkeep() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} words=
  case ${{COMP_WORDS[1]}}:${{COMP_WORDS[COMP_CWORD-1]}}:$current in
{}  esac
  if [ "$COMP_CWORD" -eq 1 ]; then words='{} --help --version'; fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _tensorkeep tensorkeep)script",
              cases, join(names, " "));
}

std::string zsh_specification(const Option& option) {
  const std::string action = option.choices.empty() ? "_files" : "(" + join(option.choices, " ") + ")";
  if (option.is_positional())
    return single_quoted(text("{}:{}:{}", option.arity >= Option::Arity::kMany ? "*" : "", option.names, action));
  const std::string help = replace_all(replace_all(option.help, "\\", "\\\\"), "]", "\\]");
  std::vector<std::string> specifications;
  for (const std::string_view name : split(option.names, ',')) {
    specifications.push_back(
        single_quoted(text("{}{}[{}]{}", option.arity == Option::Arity::kRepeated ? "*" : "", name, help,
                           option.arity == Option::Arity::kFlag ? "" : text(":{}:{}", option.value_name, action))));
  }
  return join(specifications, " ");
}

std::string zsh_script(const std::vector<Command>& commands) {
  std::string names;
  std::string cases;
  for (const Command& command : commands) {
    names += text("    {}\n", single_quoted(command.name + ":" + command.summary));
    cases += text("    {}) _arguments", command.name);
    for (const Option& option : command.options) cases += " \\\n      " + zsh_specification(option);
    cases += " ;;\n";
  }
  return text(R"script(#compdef tensorkeep
_tensorkeep() {{
  local -a subcommands=(
{}  )
  if (( CURRENT == 2 )); then _describe command subcommands; return; fi
  shift words; (( CURRENT-- ))
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _tensorkeep ]]; then _tensorkeep "$@"; else compdef _tensorkeep tensorkeep; fi)script",
              names, cases);
}

Exit run_completion(const Arguments& arguments, const Context& /*context*/) {
  const std::string shell = arguments.string("SHELL");
  if (shell != "bash" && shell != "zsh") fail("there are completions for bash and zsh, not for {}", quote(shell));
  const std::string script = shell == "bash" ? bash_script(all_commands()) : zsh_script(all_commands());
  for (const std::string_view line : split(script, '\n')) print(line);
  return kFine;
}

}  // namespace

std::vector<Command> completion_commands() {
  Option shell = positional("SHELL", "bash or zsh");
  shell.choices = {"bash", "zsh"};
  return {{"completion",
           "Print a shell's completion script",
           {"completion bash >> ~/.bash_completion"},
           {shell},
           run_completion}};
}

}  // namespace tensorkeep::cli
