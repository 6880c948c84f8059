#include "tensorkeep/containers/json.h"
#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/pattern.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/inflate.h"
#include "tensorkeep/io/paths.h"
#include "tensorkeep/search/symbols.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {
namespace {

constexpr std::int64_t kMostSymbols = 10'000'000;
constexpr std::size_t kLongestTitle = 3;
const char* const kUnused = "<unused>";

void give_id(std::vector<std::string>& names, std::string_view name, std::int64_t id) {
  if (id < 0 || id >= kMostSymbols) fail("{} has the id {}, and the limit is {}", quote(name), id, kMostSymbols);
  if (id >= std::ssize(names)) names.resize(id + 1, kUnused);
  if (names[id] != kUnused && names[id] != name)
    fail("{} and {} both have the id {}", quote(names[id]), quote(name), id);
  names[id] = name;
}

std::vector<std::string> names_in_json(const Value& json) {
  std::vector<std::string> names;
  if (json.is_sequence()) {
    for (const Value& name : json.items()) names.push_back(name.str());
  } else {
    for (const auto& [name, id] : json.entries()) give_id(names, name.str(), id.integer());
  }
  return names;
}

std::vector<std::string> names_by_line(const std::vector<std::string>& lines) {
  static const Pattern kScored(R"((\S+)\t(0|-[\d.e+-]+)$)");
  static const Pattern kQuoted(R"re((?|'(.*)'|"(.+)")$)re");
  std::vector<std::string> names;
  for (const std::string& line : lines) {
    if (line.empty() || (line.starts_with("# ") && !trim(line.substr(1)).empty())) continue;
    const std::string_view name = trim(line).empty() ? " " : trim(line);
    const auto inner = kScored.match(name) ? kScored.match(name) : kQuoted.match(name);
    names.emplace_back(inner ? (*inner)[1] : name);
  }
  if (names.size() != 1) return names;
  const auto cells = split(names[0], ',');
  std::vector<std::string> listed;
  listed.reserve(cells.size());
  for (const std::string_view cell : cells) listed.emplace_back(cell == " " ? cell : trim(cell));
  return listed;
}

}  // namespace

std::optional<std::vector<std::string>> read_symbols(const std::vector<std::string>& lines) {
  static const Pattern kPair(R"re((?|\s*"(.+)"\s*[,;\t]|\s*(\S+?)(?:\s*[,;]\s*|\s+)|( )[ \t,;])(\d+)[\s,;]*$)re");
  std::vector<std::string> names;
  std::size_t title = 0;
  std::size_t pairs = 0;
  std::string clash;
  for (const std::string& line : lines) {
    if (const auto pair = kPair.match(line)) {
      ++pairs;
      try {
        give_id(names, (*pair)[1], parse_int((*pair)[2]).value_or(-1));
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
      if (extension_of(path) == ".json" || trim(whole).starts_with("[\"") || trim(whole).starts_with("{\"")) {
        const std::string added = join_path(folder_of(path), "added_tokens.json");
        names = names_in_json(parse_json(whole));
        const Value more =
            parse_json(base_name(path) == "vocab.json" ? fs.read_if_present(added).value_or("{}") : "{}");
        for (const auto& [name, id] : more.entries()) give_id(names, name.str(), id.integer());
      } else {
        const auto symbols = read_symbols(lines);
        numbered = symbols.has_value();
        names = symbols ? *symbols : names_by_line(lines);
        if (const auto odd =
                std::ranges::find_if(names, [](const std::string& name) { return words_of(name).size() > 1; });
            odd != names.end())
          fail("the line {} is not one label, and not all lines are a token and its id", quote(*odd));
      }
    }
    if (names.empty()) fail("it holds no labels");
    // Athena, whose files these are, puts the blank after them.
    return Vocabulary(std::move(names), numbered);
  });
}

}  // namespace tensorkeep
