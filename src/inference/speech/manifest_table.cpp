#include "containers/csv.h"
#include "containers/json.h"
#include "core/pattern.h"
#include "inference/speech/manifests.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLinesAboveHeader = 20;

struct Header {
  char separator;
  std::size_t line;
  std::size_t columns;
  std::size_t audio;
  std::optional<std::size_t> reference;
  std::optional<std::size_t> speaker;

  bool fits(const Row& cells) const { return cells.size() > std::max(audio, reference.value_or(0)); }
};

Row cells_of(const std::string& line, char separator) {
  std::size_t index = 0;
  return read_row({line}, index, separator);
}

Header find_header(const std::vector<std::string>& lines) {
  static const Pattern kAudio(R"((?i)((wav|audio)[\W_]*)?(file[\W_]*(name|path)?|path)$|(wav|audio)$)");
  static const Pattern kReference(R"((?i)(transcript(ion)?s?|text|sentence|reference)$)");
  static const Pattern kSpeaker(R"((?i)(speaker|spk)([\W_]*id)?$)");
  for (std::size_t line = 0; line < std::min(lines.size(), kLinesAboveHeader); ++line) {
    std::optional<Header> widest;
    for (const char separator : {'\t', ',', ';', '|'}) {
      const Row cells = cells_of(lines[line], separator);
      const auto column = [&](const Pattern& name) -> std::optional<std::size_t> {
        const auto found =
            std::ranges::find_if(cells, [&](const std::string& cell) { return name.match(cell).has_value(); });
        return found == cells.end() ? std::nullopt : std::optional(found - cells.begin());
      };
      if (column(kAudio) && (!widest || cells.size() > widest->columns))
        widest = {separator, line, cells.size(), *column(kAudio), column(kReference), column(kSpeaker)};
    }
    if (widest) return *widest;
  }
  fail(
      "it has no header that names the recordings\n  hint: Athena's and DeepSpeech's have the columns wav_filename and "
      "transcript");
}

/// The row at `index`, and the further lines of a quoted cell, unless one of them could be a row itself: a stray quote
/// in a transcript must not swallow the rows after it.
Row row_at(const std::vector<std::string>& lines, std::size_t& index, const Header& header) {
  const auto is_row = [&](const Row& cells) {
    return header.fits(cells) && extension_of(cells[header.audio]).size() > 1 && !contains(cells[header.audio], "\"");
  };
  std::size_t end = index + 1;
  while (end < lines.size() && !is_row(cells_of(lines[end], header.separator))) ++end;
  const auto start = lines.begin() + static_cast<std::ptrdiff_t>(index);
  const std::vector<std::string> own(start, lines.begin() + static_cast<std::ptrdiff_t>(end));
  std::size_t last = 0;
  Row cells = read_row(own, last, header.separator);
  if (last > 0 && !contains(own[last], "\"")) return cells_of(own[0], header.separator);
  index += last;
  return cells;
}

}  // namespace

std::vector<Clip> clips_in_table(FileSystem& fs, const std::string& path, const std::vector<std::string>& lines) {
  const Header header = find_header(lines);
  const Row names = cells_of(lines[header.line], header.separator);
  std::vector<Clip> clips;
  for (std::size_t i = header.line + 1; i < lines.size(); ++i) {
    Row cells =
        std::ranges::count(lines[i], '"') % 2 == 1 ? row_at(lines, i, header) : cells_of(lines[i], header.separator);
    if (cells == names || std::ranges::all_of(cells, &std::string::empty)) continue;
    if (!is_utf8(join(cells, " "))) fail("line {} is not UTF-8\n  hint: save the file as UTF-8", i + 1);
    while (cells.size() > header.columns && cells.back().empty()) cells.pop_back();
    // A transcript in the last column may hold the separator, unquoted.
    for (; cells.size() > header.columns && header.reference == header.columns - 1; cells.pop_back())
      cells.end()[-2] += text("{} {}", header.separator, cells.back());
    if (cells.size() > header.columns || !header.fits(cells))
      fail("line {} has {}, and the header has {}", i + 1, count_of(cells.size(), "cell"), header.columns);
    if (cells[header.audio].empty()) fail("line {} has nothing under {}", i + 1, quote(names[header.audio]));
    cells.resize(header.columns);
    Clip& clip = clips.emplace_back(Clip{.path = recording_named_in(fs, path, cells[header.audio])});
    if (header.reference) clip.reference = cells[*header.reference];
    if (header.speaker && !cells[*header.speaker].empty()) clip.speaker = cells[*header.speaker];
  }
  return clips;
}

}  // namespace tensorkeep
