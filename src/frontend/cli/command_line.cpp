#include <sys/resource.h>

#include <algorithm>

#include "core/platform.h"
#include "frontend/cli/command.h"
#include "frontend/cli/hand_over.h"
#include "frontend/cli/help.h"
#include "frontend/cli/parse.h"
#include "frontend/cli/terminal.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

/// Many sharded inputs are many open files.
void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, platform::most_open_files());
  setrlimit(RLIMIT_NOFILE, &limit);
}

Exit answer_with(const std::string& answer) {
  std::fputs(answer.c_str(), stdout);
  finish_output();
  return kFine;
}

Value settings_from(const Command& command, const std::map<std::string, std::vector<std::string>>& given) {
  const Value settings = Value::map();
  for (const Option& option : command.options) {
    if (option.is_positional() || option.key() == "--json" || !given.contains(option.key())) continue;
    const std::vector<std::string>& values = given.at(option.key());
    Value value = option.arity == Option::Arity::kFlag ? Value(true) : Value(values.back());
    if (option.arity == Option::Arity::kRepeated) value = Value::list_of(values);
    settings.add(replace_all(option.key().substr(2), "-", "_"), value);
  }
  return settings;
}

int parse_and_run(const std::vector<std::string>& words, const Host& host) {
  if (words.empty()) {
    std::fputs(general_help().c_str(), stderr);
    return kTrouble;
  }
  if (words[0] == "--version") return answer_with("tensorkeep " TENSORKEEP_VERSION "\n");
  if (words[0] == "help" || words[0] == "--help" || words[0] == "-h")
    return answer_with(words.size() > 1 && !words[1].starts_with('-') && words[1] != "help"
                           ? help_for(command_named(words[1]))
                           : general_help());
  const Command command = command_named(words[0]);
  auto given = parse_words(command, std::span(words).subspan(1));
  if (!given) return answer_with(help_for(command));
  for (const auto& [key, values] : *given) {
    if (!host.runtime.load_model && std::ranges::any_of(values, is_url)) throw NeedsPython();
  }
  const Value settings = settings_from(command, *given);
  raise_file_limit();
  const Exit status = command.run(Arguments(*std::move(given), settings, host.runtime), terminal_context());
  finish_output();
  return status;
}

}  // namespace

int run_command_line(int argc, char** argv, const Host& host) {
  try {
    return parse_and_run({argv + 1, argv + argc}, host);
  } catch (const NeedsPython&) {
    hand_over_to_python(argv);
  } catch (const Interrupted& interrupted) {
    interrupted.die();
  } catch (const NotFoundError& error) {
    say(error.what());
    return kNo;
  } catch (const OutOfMemory& error) {
    say(error.what());
  } catch (const std::bad_alloc&) {
    say("out of memory");
  } catch (const std::exception& error) {
    say(host.describe(error));
  }
  return kTrouble;
}

}  // namespace tensorkeep::cli
