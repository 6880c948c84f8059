// Streams the lines of a text file to the reader that its first lines call for.

#include "core/limits.h"
#include "core/pattern.h"
#include "io/inflate.h"
#include "io/line_splitter.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kSampleBytes = 1 << 20;

/// The line with "#" for each run of digits.
std::string outline_of(std::string_view line) {
  std::string outline;
  for (const char c : trim(line)) {
    if (c < '0' || c > '9') {
      outline += c;
    } else if (!outline.ends_with('#')) {
      outline += '#';
    }
  }
  return outline;
}

/// Whether the last line stops part of the way through what the lines before it have, as "4,0." does after "3,0.61".
bool stops_short(const Source& file, std::string_view last_line) {
  constexpr std::size_t kLinesCompared = 200;
  constexpr std::uint64_t kBytesCompared = 256 << 10;
  // A gzipped file that is cut short fails to unpack instead.
  if (is_gzipped(file)) return false;
  const std::string last = outline_of(last_line);
  if (!contains(last, "#") || last.ends_with('}') || last.ends_with(']')) return false;

  const std::uint64_t end = file.size() - last_line.size();
  const std::uint64_t start = end - std::min(end, kBytesCompared);
  const std::string before = replace_all(replace_all(read_range(file, start, end - start), "\r\n", "\n"), "\r", "\n");
  const std::vector<std::string_view> lines = split(before, '\n');
  bool begins_another = false;
  for (std::size_t i = lines.size() - std::min(lines.size(), kLinesCompared); i < lines.size(); ++i) {
    const std::string earlier = outline_of(lines[i]);
    if (earlier == last) return false;
    if (earlier.starts_with(last)) begins_another = true;
  }
  return begins_another;
}

/// Whether the file starts as one JSON value over many lines does, and not as JSON Lines or "[INFO] ..." do.
bool starts_json_document(const Sample& sample) {
  static const Pattern kOpening(R"(\s*(\[\s*(\{|$)|\{\s*$|\{\s*"[^"]*"\s*:\s*\[[^}]*$))");
  return !sample.empty() && kOpening.match(std::string_view(sample[0]).substr(0, 1000));
}

class TextFile {
 public:
  explicit TextFile(LogSink& sink) : sink_(sink) {}

  void read(std::string_view line) {
    if (!reader_ && sample_bytes_ > sample_limit_) start_reader();
    if (reader_) {
      reader_->read(line, ++lines_read_);
      return;
    }
    sample_.emplace_back(line);
    sample_bytes_ += line.size() + sizeof(std::string);
    if (sample_.size() == 1 && starts_json_document(sample_)) sample_limit_ = limits::kHeaderBytes;
  }

  void finish() {
    if (!reader_) {
      const auto document = as_json(join(sample_, "\n"));
      if (document && read_json_document(*document, sink_)) return;
      start_reader();
    }
    reader_->finish();
  }

 private:
  void start_reader() {
    if (sample_bytes_ > limits::kHeaderBytes) {
      fail("a JSON document is over the limit of {}\n  hint: save it as JSON Lines, one record to a line",
           human_size(limits::kHeaderBytes));
    }
    reader_ = table_reader(sample_, sink_);
    if (!reader_) reader_ = console_reader(sample_, sink_);
    for (const std::string& line : sample_) reader_->read(line, ++lines_read_);
    sample_ = {};
  }

  LogSink& sink_;
  Sample sample_;
  std::uint64_t sample_bytes_ = 0;
  std::uint64_t sample_limit_ = kSampleBytes;
  std::unique_ptr<LineReader> reader_;
  std::size_t lines_read_ = 0;
};

}  // namespace

void for_each_whole_line(FileSystem& fs, const std::string& path, std::vector<std::string>& notes,
                         const std::function<void(std::string_view)>& on_line) {
  const SourcePtr file = fs.open(path);
  std::size_t count = 0;
  LineSplitter lines([&](std::string_view line) {
    ++count;
    on_line(line);
  });
  with_context(path, [&] {
    read_unzipped(*file, [&](std::string_view block) { lines.feed(block); });
    const std::string& last_line = lines.unfinished_line();
    if (last_line.empty()) return;
    if (stops_short(*file, last_line)) {
      notes.push_back(text("{}: ignored line {}, which looks cut short; if it is whole, end it with a line break", path,
                           count + 1));
    } else {
      on_line(last_line);
    }
  });
}

void read_log_file(FileSystem& fs, const std::string& path, LogSink& sink) {
  if (is_event_file(base_name(path))) {
    read_events(fs, path, "", sink);
    return;
  }
  sink.start_file(fs.stat(path).value_or(FileInfo()).modified);
  TextFile file(sink);
  for_each_whole_line(fs, path, sink.notes, [&](std::string_view line) { file.read(line); });
  with_context(path, [&] { file.finish(); });
}

void fail_without_scores(const std::string& path) {
  fail(
      "{}: no scores with a step or an epoch were found\n  hint: a table needs a \"step\" or \"epoch\" column; text "
      "needs lines like \"epoch: 3 loss: 0.25\"",
      path);
}

}  // namespace tensorkeep
