#include "frontend/cli/terminal.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <utility>

#include "containers/json.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

std::atomic<int> pending_signal = 0;

/// Appears only on a terminal, and only once the work has taken long enough to notice.
class ProgressBar {
 public:
  void update(std::uint64_t done, std::uint64_t total) {
    const auto time = Clock::now();
    if (done < done_ || total != total_) start_ = drawn_ = time;
    done_ = done;
    total_ = total;
    if (done >= total) clear();
    if (!on_terminal_ || done >= total || time - drawn_ < std::chrono::milliseconds(visible_ ? 100 : 300)) return;
    drawn_ = time;
    visible_ = true;
    constexpr std::size_t kWidth = 28;
    const double share = static_cast<double>(done) / static_cast<double>(total);
    const double seconds = std::chrono::duration<double>(time - start_).count();
    std::string bar;
    for (std::size_t i = 0; i < kWidth; ++i) bar += static_cast<double>(i) < share * kWidth ? "█" : "░";
    std::fputs(
        text("\r{} {:3.0f}% of {}, {}/s, {:.0f} s left\x1b[K", bar, 100 * share, human_size(total),
             human_size(static_cast<std::uint64_t>(static_cast<double>(done) / seconds)), seconds * (1 - share) / share)
            .c_str(),
        stderr);
  }

  void clear() {
    if (std::exchange(visible_, false)) std::fputs("\r\x1b[K", stderr);
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool visible_ = false;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
  Clock::time_point start_;
  Clock::time_point drawn_;
};

ProgressBar& progress_bar() {
  static ProgressBar bar;
  return bar;
}

/// In characters, roughly: each UTF-8 sequence counts as one.
std::size_t width_of(std::string_view cell) {
  return std::ranges::count_if(cell, [](char c) { return (c & 0xc0) != 0x80; });
}

void print_as_it_is(std::string_view line) {
  progress_bar().clear();
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fputc('\n', stdout);
}

}  // namespace

void Interrupted::die() const {
  progress_bar().clear();
  std::fflush(stdout);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  std::_Exit(128 + signal);
}

void clean_up_on_interrupt() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { pending_signal = signal; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup, an ignored signal stays so.
    if (std::signal(signal, SIG_IGN) != SIG_IGN) sigaction(signal, &action, nullptr);
  }
  // A limit on file size then shows as an error from write().
  std::signal(SIGXFSZ, SIG_IGN);
}

Context terminal_context() {
  Context context;
  context.on_note = say;
  context.on_progress = [](std::uint64_t done, std::uint64_t total) {
    if (pending_signal != 0) throw Interrupted{pending_signal};
    progress_bar().update(done, total);
  };
  return context;
}

void print(std::string_view line) { print_as_it_is(printable(line)); }

void print_cells(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  print_as_it_is(join(cells, "\t"));
}

void print_path(std::string_view path, std::string_view remark) {
  print_as_it_is((isatty(STDOUT_FILENO) ? printable(path) : std::string(path)) + printable(remark));
}

void print_json(const Value& value, JsonStyle style) {
  style.for_terminal = true;
  print_as_it_is(to_json(value, style));
}

void print_json(const Value& value) { print_json(value, {.indent = isatty(STDOUT_FILENO) ? 2 : 0}); }

void say(std::string_view message) {
  progress_bar().clear();
  std::fflush(stdout);
  std::fputs(text("tensorkeep: {}\n", printable_message(without_credentials(message))).c_str(), stderr);
}

void finish_output() {
  progress_bar().clear();
  if (std::fflush(stdout) != 0 || std::ferror(stdout))
    throw IoError(text("cannot write to standard output: {}", std::strerror(errno)), errno);
}

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    right_.push_back(heading.starts_with('>'));
    heading.erase(0, right_.back());
  }
  add(std::move(headings));
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  cells.resize(right_.size());
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  // One very long name should not push all other rows off the screen.
  constexpr std::size_t kWidest = 90;
  std::vector<std::size_t> widths(right_.size());
  for (const auto& row : rows_) {
    for (std::size_t c = 0; c < row.size(); ++c)
      widths[c] = std::max(widths[c], width_of(row[c]) > kWidest ? 0 : width_of(row[c]));
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t c = 0; c < row.size(); ++c) {
      const std::string padding(widths[c] - std::min(widths[c], width_of(row[c])), ' ');
      line += (right_[c] ? padding + row[c] : row[c] + padding) + "  ";
    }
    print_as_it_is(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string grouped(std::int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > (number < 0); at -= 3) digits.insert(at, ",");
  return digits;
}

std::string brief(const Value& number) { return number.is_null() ? "" : text("{:.6g}", number.number()); }

}  // namespace tensorkeep::cli
