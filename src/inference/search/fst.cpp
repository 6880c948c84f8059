#include "tensorkeep/search/fst.h"

#include <cmath>
#include <utility>

#include "inference/search/symbols.h"
#include "io/cursor.h"
#include "io/inflate.h"
#include "io/lines.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::int32_t kFstMagic = 2125659606;
constexpr std::int32_t kHasInputSymbols = 1, kHasOutputSymbols = 2, kIsAligned = 4;
constexpr std::size_t kConstStateBytes = 20;

std::string sized_string(Cursor& in) { return std::string(in.take(in.number<std::uint32_t>())); }

std::vector<std::string> embedded_symbols(Cursor& in) {
  in.skip(4);
  sized_string(in);
  in.skip(8);
  std::vector<std::string> lines;
  for (auto count = in.number<std::int64_t>(); count > 0; --count) {
    const std::string name = sized_string(in);
    lines.push_back(text("\"{}\"\t{}", replace_all(name, "\"", "\"\""), in.number<std::int64_t>()));
  }
  return read_symbols(lines).value_or(std::vector<std::string>());
}

}  // namespace

Fst::Fst(FileSystem& fs, const std::string& path, const std::string& words_path)
    : path_(path), words_path_(words_path.empty() ? path : words_path) {
  with_context(path, [&] { read(gunzipped(fs.open(path))); });
  with_context(words_path_, [&] {
    if (!words_path.empty()) words_ = read_symbols(read_lines(fs, words_path)).value_or(std::vector<std::string>());
    if (words_.empty())
      fail("it holds no table of words\n  hint: give --words, a file with a word and its id on each line");
    for (const Arc& arc : arcs_) {
      if (arc.output >= std::ssize(words_) || (arc.output > 0 && words_[arc.output] == kUnusedId))
        fail<MismatchError>(
            "the graph has the output label {}, which this table of {} lacks\n  hint: is it the token table, and not "
            "the word table?",
            arc.output, count_of(words_.size(), "word"));
    }
  });
}

void Fst::read(SourcePtr file) {
  Cursor in(std::move(file), 0, kBlockBytes);
  if (in.remaining() < 4 || in.number<std::int32_t>() != kFstMagic)
    damaged("it is not a binary OpenFst file\n  hint: fstcompile makes one from text");
  const std::string type = sized_string(in);
  const std::string arc_type = sized_string(in);
  if ((type != "vector" && type != "const") || arc_type != "standard")
    fail(
        "it is a {} FST with {} arcs, and only vector and const ones with standard arcs are read\n  hint: use "
        "fstconvert",
        quote(type), quote(arc_type));
  const auto version = in.number<std::int32_t>();
  const auto flags = in.number<std::int32_t>();
  in.skip(8);
  const auto start = in.number<std::int64_t>();
  const auto state_count = in.number<std::int64_t>();
  in.skip(8);
  if (flags & kHasInputSymbols) embedded_symbols(in);
  if (flags & kHasOutputSymbols) words_ = embedded_symbols(in);
  const auto arcs_of = [&](std::uint64_t count) { return in.take(std::min(count, in.remaining()) * sizeof(Arc)); };
  if (type == "vector") {
    // A file that was written to a pipe does not know its number of states.
    while (state_count < 0 ? !in.at_end() : std::cmp_less(states(), state_count)) {
      const auto final_cost = in.number<float>();
      add_state(final_cost, arcs_of(in.number<std::uint64_t>()));
    }
  } else {
    const auto align = [&] {
      in.skip(version == 1 || (flags & kIsAligned) ? round_up(in.position(), 16) - in.position() : 0);
    };
    align();
    const std::string table(in.take(std::min<std::uint64_t>(state_count, in.remaining()) * kConstStateBytes));
    align();
    for (std::size_t at = 0; at < table.size(); at += kConstStateBytes)
      add_state(load<float>(&table[at]), arcs_of(load<std::uint32_t>(&table[at + 8])));
  }
  if (start < 0 || std::cmp_greater_equal(start, states())) damaged("it has no start state");
  start_ = static_cast<std::int32_t>(start);
  for (const Arc& arc : arcs_) {
    if (arc.next < 0 || std::cmp_greater_equal(arc.next, states()) || arc.input < 0 || arc.output < 0 ||
        std::isnan(arc.cost))
      damaged("an arc to state {} is malformed", arc.next);
  }
}

void Fst::add_state(float final_cost, std::string_view arcs) {
  finals_.push_back(final_cost);
  for (const bool epsilon : {true, false}) {
    for (std::size_t at = 0; at < arcs.size(); at += sizeof(Arc)) {
      if (const auto arc = load<Arc>(&arcs[at]); (arc.input == 0) == epsilon) arcs_.push_back(arc);
    }
    bounds_.push_back(arcs_.size());
  }
}

void Fst::require_fit(std::size_t width, const Vocabulary& vocabulary) const {
  std::int32_t highest = 0;
  for (const Arc& arc : arcs_) highest = std::max(highest, arc.input);
  if (std::cmp_greater(highest, width))
    fail<MismatchError>(
        "{}: the graph is built for {} tokens, but the scores are {} wide\n  hint: input label i + 1 stands for column "
        "i, and disambiguation symbols must be removed",
        path_, highest, width);
  // A word may be a label too, but no word is a blank or a space.
  const auto labels =
      std::ranges::count_if(words_, [&](const std::string& word) { return vocabulary.find({word}).has_value(); });
  const bool has_silent = std::ranges::any_of(words_, [](const std::string& word) {
    return word == "<blk>" || word == "<blank>" || word == "<space>" || word == "|";
  });
  std::vector<bool> used(words_.size());
  for (const Arc& arc : arcs_) used[arc.output] = true;
  const bool mostly_unused = 2 * std::ranges::count(used, true) <= std::ssize(words_);
  if (2 * labels > std::ssize(words_) && (has_silent || mostly_unused))
    fail<MismatchError>("{}: this is the table of tokens, not of the graph's words", words_path_);
}

}  // namespace tensorkeep
