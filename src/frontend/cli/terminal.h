#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "containers/json.h"
#include "tensorkeep/core/value.h"
#include "tensorkeep/io/file_system.h"

// Results go to standard output; notes, errors and the progress bar go to standard error. Each function here
// spells out the control characters in what it is given, so its callers need not.

namespace tensorkeep::cli {

/// Thrown out of the progress callback after SIGINT or SIGTERM, so that unfinished outputs are removed.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}

  int signal;

  /// Ends the process as the signal would have.
  [[noreturn]] void die() const;
};

Context terminal_context();

/// From now on, the first SIGINT or SIGTERM is turned into Interrupted. For commands that have things to clean up.
void clean_up_on_interrupt();

void print(std::string_view line);
/// One line, with tabs between the cells.
void print_cells(std::vector<std::string> cells);
/// A path that a script may go on to open. It is exact, unless it goes to a terminal.
void print_path(std::string_view path, std::string_view remark = {});
/// Indented on a terminal, and else on one line.
void print_json(const Value& value);
void print_json(const Value& value, JsonStyle style);
void say(std::string_view message);
/// Flushes, and throws IoError if any output was lost.
void finish_output();

class Table {
 public:
  /// A heading that starts with ">" is right-aligned.
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells);
  void print() const;

 private:
  std::vector<bool> right_;
  std::vector<std::vector<std::string>> rows_;
};

/// "1,234,567".
std::string grouped(std::int64_t number);
/// Six significant digits; empty for null.
std::string brief(const Value& number);

}  // namespace tensorkeep::cli
