#include "containers/json.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "inference/search/pretrained_labels.h"
#include "inference/search/subwords.h"
#include "inference/search/symbols.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLongestTitle = 3;
constexpr std::size_t kMostGaps = 10'000;

void give_id(std::vector<std::string>& names, std::string_view name, std::int64_t id) {
  if (id < 0 || id >= limits::kSymbols)
    fail("{} has the id {}, and the limit is {}", quote(name), id, limits::kSymbols);
  if (id >= std::ssize(names)) names.resize(id + 1, kUnusedId);
  if (names[id] != kUnusedId && names[id] != name)
    fail("{} and {} both have the id {}", quote(names[id]), quote(name), id);
  names[id] = name;
}

void give_ids(std::vector<std::string>& names, const Value& ids) {
  for (const Value::Entry& entry : ids.entries()) {
    const std::string& name = entry.first.str();
    if (!entry.second.is(Value::Kind::kInt))
      fail("the id of {} is {}, and not a whole number", quote(name), to_json(entry.second));
    give_id(names, name, entry.second.integer());
  }
}

/// Millions of classes that no label names would take memory and time, and are never what was meant.
void require_few_gaps(const std::vector<std::string>& names) {
  const std::size_t gaps = std::ranges::count(names, kUnusedId);
  if (gaps > kMostGaps + names.size() / 2)
    fail("{} has the id {}, but there are only {}\n  hint: if the numbers are counts, remove them", quote(names.back()),
         names.size() - 1, count_of(names.size() - gaps, "label"));
}

/// A table that read_symbols() does not take must not pass for a list of odd labels.
void require_one_label_a_line(const std::vector<std::string>& names) {
  const auto has_cells = [](const std::string& name) { return name.find_first_of(",;", 1) != std::string::npos; };
  const bool is_table = 2 * std::ranges::count_if(names, has_cells) > std::ssize(names);
  for (const std::string& name : names) {
    if (words_of(name).size() > 1 || (is_table && has_cells(name)))
      fail("the line {} is not one label, and not all lines are a token and then its id", quote(name));
  }
}

std::vector<std::string> names_in_json(const Value& json) {
  std::vector<std::string> names;
  if (json.is_sequence()) {
    for (const Value& name : json.items()) names.push_back(name.str());
  } else {
    give_ids(names, json);
  }
  return names;
}

/// With what the files beside a Hugging Face tokenizer's add to it.
Value labels_in_json(const Value& json, FileSystem& fs, const std::string& path) {
  if (json.is_sequence() || (base_name(path) != "vocab.json" && base_name(path) != "tokenizer.json")) return json;
  const auto beside = [&](const char* name) {
    return parse_json(fs.read_if_present(join_path(folder_of(path), name)).value_or("{}"));
  };
  return pretrained_labels(json, beside("added_tokens.json"), beside("tokenizer_config.json"));
}

std::vector<std::string> names_by_line(const std::vector<std::string>& lines) {
  static const Pattern kScored(R"((\S+)\t(0|-[\d.e+-]+)$)");
  static const Pattern kQuoted(R"re((?|'(.+)'|"(.+)")$)re");
  std::vector<std::string> names;
  for (const std::string& line : lines) {
    if (line.empty() || (line.starts_with("# ") && !trim(line.substr(1)).empty())) continue;
    const std::string_view name = trim(line).empty() ? " " : trim(line);
    const auto inner = kScored.match(name) ? kScored.match(name) : kQuoted.match(name);
    names.emplace_back(inner ? (*inner)[1] : name);
  }
  // Where the space has a name, a line of spaces is just a blank line.
  if (std::ranges::count(names, "<space>") > 0) std::erase(names, " ");
  // Where labels are quoted, an empty one is the blank; elsewhere it is a closing quotation mark.
  if (std::ranges::count_if(lines, [](const std::string& line) { return line.starts_with('\''); }) >
      std::ssize(names) / 2)
    std::ranges::replace(names, "''", std::string());
  if (names.size() != 1) return names;
  const auto cells = split(names[0], ',');
  std::vector<std::string> listed;
  listed.reserve(cells.size());
  for (const std::string_view cell : cells) listed.emplace_back(cell == " " ? cell : trim(cell));
  return listed;
}

}  // namespace

std::optional<std::vector<std::string>> read_symbols(const std::vector<std::string>& lines) {
  static const Pattern kPair(R"re((?|\s*"(.+)"\s*[,;\t]|\s*(\S+?)(?:\s*[,;]\s*|\s+)|( )[ \t,;])"?(\d+)"?[\s,;]*$)re");
  std::vector<std::string> names;
  std::size_t title = 0;
  std::size_t pairs = 0;
  std::string clash;
  for (const std::string& line : lines) {
    if (const auto pair = kPair.match(line)) {
      ++pairs;
      try {
        const std::string_view name = (*pair)[1];
        const bool is_quoted = name.data() > line.data() && name.data()[-1] == '"';
        give_id(names, is_quoted ? replace_all(name, "\"\"", "\"") : std::string(name),
                parse_int((*pair)[2]).value_or(-1));
      } catch (const Error& error) {
        // Only an error if the rest is a table too: SentencePiece's scores start with several zeros.
        clash = error.what();
      }
    } else if (line.find_first_not_of(" \t,;") != std::string::npos && !line.starts_with('#') &&
               (pairs > 0 || ++title > kLongestTitle)) {
      return std::nullopt;
    }
  }
  if (!clash.empty()) throw Error(clash);
  return pairs > title ? std::optional(std::move(names)) : std::nullopt;
}

Vocabulary Vocabulary::read(FileSystem& fs, const std::string& path) {
  std::vector<std::string> names;
  if (path == "deepspeech" && !fs.exists(path)) {
    for (const char letter : std::string_view(" abcdefghijklmnopqrstuvwxyz'")) names.emplace_back(1, letter);
    names.emplace_back();
    return Vocabulary(std::move(names));
  }
  return with_context(path, [&] {
    bool numbered = false;
    if (extension_of(path) == ".model" || extension_of(path) == ".spm") {
      for (const Message& piece : Message(fs.open(path)).messages(1)) names.push_back(piece.string(1));
      numbered = true;
    } else {
      const std::vector<std::string> lines = read_lines(fs, path);
      const std::string whole = join(lines, "\n");
      if (!is_utf8(whole)) fail("it is not UTF-8 text");
      if (const auto subwords = Subwords::listed_in(lines)) {
        Vocabulary vocabulary(*subwords);
        vocabulary.subwords_ = std::make_shared<Subwords>(*subwords);
        return vocabulary;
      }
      if (extension_of(path) == ".json" || trim(whole).starts_with("[\"") || trim(whole).starts_with("{\"")) {
        names = names_in_json(labels_in_json(parse_json(whole), fs, path));
      } else {
        const auto symbols = read_symbols(lines);
        numbered = symbols.has_value();
        names = symbols ? *symbols : names_by_line(lines);
        if (!symbols) require_one_label_a_line(names);
      }
    }
    if (names.empty()) fail("it holds no labels");
    require_few_gaps(names);
    // Athena, whose files these are, puts the blank after them.
    return Vocabulary(std::move(names), numbered);
  });
}

}  // namespace tensorkeep
