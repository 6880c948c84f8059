#include "tensorkeep/tasks/evaluator.h"

#include <cctype>
#include <utility>

#include "containers/json.h"
#include "io/process.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/log.h"

namespace tensorkeep {
namespace {

/// Quotes and backslashes work as in a shell; nothing is expanded.
std::vector<std::string> split_command(std::string_view command) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote_mark = 0;
  for (std::size_t i = 0; i < command.size(); ++i) {
    const char c = command[i];
    if (!quote_mark && std::isspace(static_cast<unsigned char>(c))) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    const bool escapes = c == '\\' && i + 1 < command.size() &&
                         (!quote_mark || (quote_mark == '"' && contains("\"\\", command.substr(i + 1, 1))));
    if (escapes) {
      words.back() += command[++i];
    } else if (quote_mark ? c == quote_mark : c == '"' || c == '\'') {
      quote_mark = quote_mark ? '\0' : c;
    } else {
      words.back() += c;
    }
  }
  if (quote_mark || words.empty()) fail("the command {} is empty, or has an unclosed quote", quote(command));
  return words;
}

/// A path inside a script that is given on the command line would be read as code.
void refuse_path_in_script(const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (contains(word, "{}") && word.find_first_of(" \t\n;|&(`$") != std::string::npos) {
      fail(
          "\"{{}}\" stands inside the script {}, where a path could be run as code\n  hint: pass it as an argument: sh "
          "-c '... \"$1\"' sh {{}}",
          quote(word));
    }
  }
}

Metrics scores_in(std::string_view output, const std::string& default_name) {
  LogRecord record;
  try {
    if (trim(output).starts_with('{')) read_json_record(parse_json(output), record);
  } catch (const DamagedError&) {  // NOLINT(bugprone-empty-catch): then it is read line by line.
  }
  if (!record.metrics.empty()) return record.metrics;
  const auto lines = split(trim(output), '\n');
  for (const std::string_view line : lines) read_pairs(line, record);
  if (const auto number = parse_double(trim(lines.back()))) record.metrics[default_name] = *number;
  return record.metrics;
}

}  // namespace

Evaluator command_evaluator(const std::string& command, const std::string& default_name, const Observer& observer) {
  std::vector<std::string> words = split_command(command);
  refuse_path_in_script(words);
  if (std::ranges::none_of(words, [](const std::string& word) { return contains(word, "{}"); }))
    words.emplace_back("{}");
  return [=](const std::string& path) {
    std::vector<std::string> arguments;
    arguments.reserve(words.size());
    // A leading dash would make it an option.
    for (const std::string& word : words)
      arguments.push_back(replace_all(word, "{}", path.starts_with('-') ? "./" + path : path));
    const ScratchFile output;
    const ExitStatus status = run_process(arguments, {-1, output.descriptor()}, observer);
    if (status.signal != 0) fail("{}: the evaluator was ended by signal {}", path, status.signal);
    if (status.code != 0) fail("{}: the evaluator exited with status {}", path, status.code);
    Metrics scores = scores_in(read_all(*output.content()), default_name);
    if (scores.empty()) fail("{}: the evaluator printed no score\n  hint: print lines such as \"wer=0.12\"", path);
    return scores;
  };
}

}  // namespace tensorkeep
