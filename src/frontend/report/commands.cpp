#include "frontend/report/commands.h"

#include <algorithm>
#include <cctype>

#include "containers/json.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// One word for bash or zsh, whatever it holds.
std::string shell_word(std::string_view word) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || contains("_-./:,+", {&c, 1});
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  if (printable(word) == word && is_utf8(word)) return text("'{}'", replace_all(word, "'", R"('\'')"));
  // The page shows neither control codes nor bytes that are not UTF-8, so they are spelled for the shell.
  std::string spelled;
  for (const char c : word)
    spelled += is_plain(c) ? std::string(1, c) : text("\\x{:02x}", static_cast<unsigned char>(c));
  return text("$'{}'", spelled);
}

std::string path_word(const std::string& path) { return shell_word(path.starts_with('-') ? "./" + path : path); }

std::string option_words(std::string_view name, const std::string& value) {
  return text(" {}{}{}", name, value.starts_with('-') ? "=" : " ", shell_word(value));
}

/// Those that the report was given, so that the command reads the run as it did.
std::string reading_words(const ReportOptions& options) {
  const RunOptions& run = options.run;
  std::string words;
  if (!options.criterion.metric.empty()) words += option_words("--metric", options.criterion.metric);
  if (options.criterion.mode) words += text(" --{}", name_of(*options.criterion.mode));
  if (!run.log.empty()) words += option_words("--log", run.log);
  if (run.training) words += option_words("--training", std::to_string(*run.training));
  if (run.epoch_offset) words += option_words("--epoch-offset", std::to_string(*run.epoch_offset));
  if (!run.pattern.empty()) words += option_words("--pattern", run.pattern);
  if (run.state_file != RunOptions().state_file) words += option_words("--state-file", run.state_file);
  if (run.one_training) words += " --one-training";
  return words;
}

std::string output_words(const RunFacts& run) { return option_words("-o", "average" + run.average.ending); }

}  // namespace

std::string average_command(const RunFacts& run, const ReportOptions& options) {
  const AverageChoice& average = run.average;
  if (average.entries.empty()) return "";
  std::string line = "tensorkeep average";
  if (average.must_be_named) {
    for (const Entry& entry : average.entries) line += " " + path_word(entry.path);
    return line + output_words(run);
  }
  ReportOptions reading = options;
  if (!average.is_by_score) reading.criterion = {};
  return text("{} {} --{} {}{}{}", line, path_word(run.path), average.is_by_score ? "best" : "last",
              average.entries.size(), reading_words(reading), output_words(run));
}

std::string soup_command(const std::vector<std::string>& paths, const RunFacts& run, const ReportOptions& options) {
  std::string line = "tensorkeep average";
  for (const std::string& path : paths) line += " " + path_word(path);
  return text("{} --best-of-each 1{}{}", line, reading_words(options), output_words(run));
}

std::string prune_command(const RunFacts& run, const Retention& rules, const ReportOptions& options) {
  std::string line = "tensorkeep prune " + path_word(run.path);
  for (const auto& [name, value] : rules.rules()) line += " " + spelled_rule(name, value);
  ReportOptions reading = options;
  reading.criterion = rules.criterion;
  return line + reading_words(reading);
}

std::string spelled_rule(const std::string& name, double value) {
  return text("--{} {}", replace_all(name, "_", "-"), value);
}

}  // namespace tensorkeep
