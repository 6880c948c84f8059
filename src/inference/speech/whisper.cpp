#include "containers/json.h"
#include "conventions/languages.h"
#include "inference/networks/steps.h"
#include "inference/speech/recogniser.h"

namespace tensorkeep {
namespace {

/// In a prompt: the language is yet to be heard.
constexpr int kLanguageToDetect = -1;

int token_in(const Value& value) { return static_cast<int>(value.integer()); }

int language_token(const Value& config, const std::string& language) {
  if (lower(language) == "auto") return kLanguageToDetect;
  const Value& token = config["lang_to_id"][text("<|{}|>", language_code(language))];
  if (token.is_null())
    fail("it knows no language {}\n  hint: give a code such as de, a name such as German, or auto", quote(language));
  return token_in(token);
}

/// As Transformers builds it: a language or a task goes before the older forced_decoder_ids.
std::vector<int> whisper_prompt(const Value& config, const TranscribeOptions& options) {
  const std::string language = options.language.empty() ? config["language"].str_or("") : options.language;
  const std::string task = lower(options.task.empty() ? config["task"].str_or("") : options.task);
  const bool has_languages = config["is_multilingual"] != Value(false) && !config["lang_to_id"].entries().empty();
  if (!task.empty() && task != "transcribe" && task != "translate")
    fail("the task is transcribe or translate, not {}", quote(task));
  std::vector<int> prompt{token_in(config.at("decoder_start_token_id"))};
  if (language.empty() && task.empty()) {
    for (const Value& forced : config["forced_decoder_ids"].items()) {
      if (forced.item(0) != Value(prompt.size())) fail("its forced_decoder_ids leave a gap, and cannot be honoured");
      prompt.push_back(forced.item(1).is_null() ? kLanguageToDetect : token_in(forced.item(1)));
    }
    if (has_languages && prompt.size() == 1) prompt.push_back(kLanguageToDetect);
    if (!has_languages) std::erase(prompt, kLanguageToDetect);
  } else if (has_languages) {
    prompt.push_back(language_token(config, language.empty() ? "auto" : language));
    prompt.push_back(token_in(config.at("task_to_id").at(task.empty() ? "transcribe" : task)));
  } else if (config["is_multilingual"] != Value(false)) {
    fail(
        "it has no generation_config.json that lists its languages\n  hint: copy that of the Whisper model that it was "
        "tuned from");
  } else if (task == "translate" ||
             (!language.empty() && language_code(language) != "en" && lower(language) != "auto")) {
    fail("it transcribes English only");
  }
  const Value& without_times = config["no_timestamps_token_id"];
  if (without_times.is_null() && config["forced_decoder_ids"].is_null())
    fail(
        "it has no generation_config.json that names its special tokens\n  hint: copy that of the Whisper model that "
        "it was tuned from");
  if (!without_times.is_null() && prompt.back() != token_in(without_times)) prompt.push_back(token_in(without_times));
  return prompt;
}

void refuse_other_searches(const Value& config) {
  const Value neutral = Value::map({{"repetition_penalty", 1},
                                    {"no_repeat_ngram_size", 0},
                                    {"min_length", 0},
                                    {"min_new_tokens", 0},
                                    {"do_sample", false},
                                    {"return_timestamps", false},
                                    {"no_speech_threshold", Value()},
                                    {"logprob_threshold", Value()},
                                    {"bad_words_ids", Value()},
                                    {"sequence_bias", Value()}});
  for (const auto& [name, value] : neutral.entries()) {
    const Value& given = config[name.str()];
    const bool is_neutral = given.is_number() && value.is_number() ? given.number() == value.number() : !given.truthy();
    if (!is_neutral)
      fail("its setting {}: {} cannot be honoured\n  hint: remove it from generation_config.json", name.str(),
           to_json(given));
  }
}

std::shared_ptr<const Tokenizer> whisper_tokenizer(const RecogniserParts& parts) {
  const std::string& given = parts.options.decoding.labels;
  if (given.empty() && parts.networks.find_file(*parts.context.fs, {"tokenizer.json", "tokenizer_config.json"}).empty())
    fail("no tokenizer lies with it\n  hint: give the folder of one as --vocab");
  return open_tokenizer(parts.networks, given, parts.runtime, *parts.context.fs);
}

class Whisper final : public Recogniser {
 public:
  explicit Whisper(const RecogniserParts& parts)
      : networks_(parts.networks),
        tokenizer_(whisper_tokenizer(parts)),
        prompt_(whisper_prompt(networks_.config, parts.options)) {
    const Value& config = networks_.config;
    if (!networks_.encoder) fail("it has no decoder that gives text");
    refuse_other_searches(config);
    const Settings settings(config);
    double penalty = 1;
    settings.read("length_penalty", penalty);
    search_ = {.beam = 1, .ends = {token_in(config.at("eos_token_id"))}, .stops_early = true};
    search_.length_penalty = [penalty](std::size_t length) { return std::pow(static_cast<double>(length), penalty); };
    settings.read("num_beams", search_.beam, 1);
    if (parts.options.decoding.beam) search_.beam = static_cast<std::size_t>(*parts.options.decoding.beam);
    limit_ = config.at("max_target_positions").integer() - prompt_.size();
    std::size_t asked = limit_;
    for (const char* name : {"max_length", "max_new_tokens"}) settings.read(name, asked, 1);
    limit_ = std::min(limit_, asked);
  }

  Heard recognise(const Tensor& input) override {
    // Transformers' decoder keeps its cache between steps.
    const std::scoped_lock lock(mutex_);
    Tensor hidden = networks_.encoder->main_output(networks_.encoder->run_on(input, {}, 2), {"last_hidden"});
    hidden.name = "encoder_hidden_states";
    std::vector<int> prompt = prompt_;
    if (const auto open = std::ranges::find(prompt, kLanguageToDetect); open != prompt.end())
      *open = language_heard_in(hidden);
    const auto suppressing = [&, step = optimum_step(networks_, {hidden}, {prompt})](
                                 const std::vector<Prefix>& prefixes, Matrix& scores) {
      step(prefixes, scores);
      suppress("suppress_tokens", scores);
      if (prefixes[0].tokens.empty()) suppress("begin_suppress_tokens", scores);
    };
    Hypothesis best = beam_search(suppressing, {limit_}, search_)[0].at(0);
    best.text = trim(tokenizer_->decode(best.tokens));
    return {best};
  }

 private:
  int language_heard_in(const Tensor& hidden) const {
    Matrix first;
    optimum_step(networks_, {hidden}, {{prompt_[0]}})({Prefix()}, first);
    const auto likelihood = [&](const Value::Entry& language) { return first.values.at(language.second.integer()); };
    return token_in(std::ranges::max(networks_.config["lang_to_id"].entries(), {}, likelihood).second);
  }

  void suppress(const char* list, Matrix& scores) const {
    for (const Value& token : networks_.config[list].items()) {
      if (!fits(token.integer(), 1, scores.columns)) continue;
      for (std::size_t row = 0; row < scores.rows; ++row) scores[row][token.integer()] = kImpossible;
    }
  }

  Networks networks_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::vector<int> prompt_;
  BeamOptions search_;
  std::size_t limit_ = 0;
  std::mutex mutex_;
};

}  // namespace

std::unique_ptr<Recogniser> make_whisper(const RecogniserParts& parts) {
  return with_context(parts.networks.path, [&] { return std::make_unique<Whisper>(parts); });
}

}  // namespace tensorkeep
