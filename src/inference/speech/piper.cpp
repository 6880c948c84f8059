#include "inference/speech/piper.h"

#include "core/pattern.h"
#include "inference/search/unicode.h"
#include "io/process.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The text goes to standard input, so that none of it is taken for an option.
std::string pronounced(std::string_view clause, const std::string& voice, const Observer& observer) {
  static const Pattern kLanguageSwitch(R"(\([\w-]+\))");
  // Double brackets would start espeak-ng's own phoneme codes, and a control character one of its commands.
  std::string plain = replace_all(clause, "[", "[ ");
  std::ranges::replace_if(plain, [](char c) { return static_cast<unsigned char>(c) < ' '; }, ' ');
  const SourcePtr input = ScratchFile(plain + "\n").content();
  const ScratchFile output;
  try {
    if (const ExitStatus status = run_process({"espeak-ng", "-q", "--ipa", "--stdin", "-b", "1", "-v", voice},
                                              {input->descriptor(), output.descriptor()}, observer);
        status.code != 0 || status.signal != 0)
      fail("espeak-ng cannot speak with the voice {}", quote(voice));
  } catch (const IoError& error) {
    fail("{}\n  hint: Piper's voices need espeak-ng: apt-get install espeak-ng", error.what());
  }
  std::string phonemes = replace_all(read_all(*output.content()), "\n", " ");
  while (const auto mark = kLanguageSwitch.search(phonemes))
    phonemes.erase((*mark)[0].data() - phonemes.data(), (*mark)[0].size());
  return std::string(trim(phonemes));
}

}  // namespace

std::vector<int> piper_phonemes(const std::string& sentence, const Value& config, const Observer& observer) {
  // espeak-ng's command leaves punctuation out, and the voices pause by it.
  static const Pattern kClause(R"((?s)(.+?)(?:(?<!\b[MD]r|\bMrs|\b[A-Z]|\bSt|\bMs)([,.;:?!])["')]*(?:\s+|$)|$))");
  std::string phonemes;
  if (config["phoneme_type"] == Value("text")) {
    phonemes = lower_case(sentence);
    // To the voice, these are its start, its end and its padding.
    std::ranges::replace_if(phonemes, [](char c) { return c == '^' || c == '$' || c == '_'; }, ' ');
  } else {
    for (const auto& clause : kClause.find_all(sentence))
      phonemes += text("{}{}{}", phonemes.empty() ? "" : " ",
                       pronounced(clause[1], config["espeak"]["voice"].str_or("en-us"), observer),
                       clause.size() > 2 ? clause[2] : "");
  }
  const Value& table = config.at("phoneme_id_map");
  std::vector<int> ids;
  std::vector<std::string> unknown;
  const std::string framed = "^" + decomposed(phonemes);
  for (const std::string_view phoneme : characters_of(framed)) {
    if (table[phoneme].is_null()) unknown.emplace_back(phoneme);
    for (const Value& id : table[phoneme].items())
      ids.insert(ids.end(), {static_cast<int>(id.integer()), static_cast<int>(table.at("_").item(0).integer())});
  }
  ids.push_back(static_cast<int>(table.at("$").item(0).integer()));
  if (!unknown.empty()) observer.note(text("the voice lacks the sounds {}, in {}", some_of(unknown), quote(sentence)));
  return ids;
}

Tensor piper_scales(const Value& config) {
  const auto scale = [&](const char* name, double usual) {
    return static_cast<float>(config["inference"][name].is_null() ? usual : config["inference"][name].number());
  };
  return float_tensor("scales", {3}, {scale("noise_scale", 0.667), scale("length_scale", 1), scale("noise_w", 0.8)});
}

}  // namespace tensorkeep
