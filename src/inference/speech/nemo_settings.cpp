#include "inference/speech/nemo_settings.h"

#include "containers/json.h"
#include "formats/nemo.h"
#include "inference/search/unicode.h"
#include "io/paths.h"

namespace tensorkeep {
namespace {

Value features_of_preprocessor(const Value& preprocessor) {
  const Settings given(preprocessor);
  if (!given.take("_target_").str_or("").ends_with("AudioToMelSpectrogramPreprocessor"))
    fail("the features of {} cannot be computed", to_json(preprocessor["_target_"]));
  // These act only in training, or on padding.
  for (const char* name : {"dither", "pad_to", "pad_value", "nb_augmentation_prob", "nb_max_freq", "stft_conv", "rng"})
    given.take(name);
  const Value usual = Value::map({{"window", "hann"},
                                  {"preemph", 0.97},
                                  {"log", true},
                                  {"log_zero_guard_type", "add"},
                                  {"log_zero_guard_value", 0x1p-24},
                                  {"frame_splicing", 1},
                                  {"exact_pad", false},
                                  {"stft_exact_pad", false},
                                  {"mag_power", 2.0},
                                  {"mel_norm", "slaney"},
                                  {"use_torchaudio", false}});
  for (const auto& [name, value] : preprocessor.entries()) {
    const Value& only = usual[name.str()];
    if (only.is_null()) continue;
    given.take(name.str());
    if (only.is_number() && value.is_number() ? only.number() != value.number() : only != value)
      fail("the setting {}: {} cannot be honoured", name.str(), to_json(value));
  }
  double rate = 16000;
  double window = 0.02;
  double hop = 0.01;
  std::size_t bins = 64;
  given.read("sample_rate", rate, 1);
  given.read("window_size", window);
  given.read("window_stride", hop);
  given.read("features", bins);
  if (const Value& samples = given.take("n_window_size"); samples.truthy()) window = samples.number() / rate;
  if (const Value& samples = given.take("n_window_stride"); samples.truthy()) hop = samples.number() / rate;
  const auto& entries = preprocessor.entries();
  const bool is_stated = std::ranges::count(entries, Value("normalize"), &Value::Entry::first) > 0;
  const Value normalise = is_stated ? given.take("normalize") : Value("per_feature");
  if (normalise == Value("all_features") || normalise.has_node())
    fail("the setting normalize: {} cannot be honoured", to_json(normalise));
  Value features = Value::map({{"sample_rate", rate},
                               {"window_ms", 1000 * window},
                               {"hop_ms", 1000 * hop},
                               {"bins", bins},
                               {"low_hz", given.take("lowfreq")},
                               {"high_hz", given.take("highfreq")},
                               {"fft_size", given.take("n_fft")},
                               {"unnormalized", normalise != Value("per_feature")}});
  given.finish();
  return features;
}

NemoSettings settings_in_archive(const NemoOrigin& archive) {
  const Value configuration = archive.configuration();
  NemoSettings settings{.features = features_of_preprocessor(configuration["preprocessor"]),
                        .labels = archive.labels()};
  if (!settings.labels.empty()) settings.label_count = settings.labels.size();
  const Value& decoding = configuration["decoding"];
  if (decoding["big_blank_durations"].truthy()) fail("a transducer with several blanks cannot be searched");
  for (const Value& duration : decoding["durations"].items())
    settings.durations.push_back(static_cast<int>(duration.integer()));
  for (const char* name : {"max_symbols_per_step", "max_symbols"})
    Settings(decoding["greedy"]).read(name, settings.tokens_per_frame, 1);
  return settings;
}

NemoSettings settings_in_metadata(const Network& encoder) {
  NemoSettings settings;
  // The models with the preprocessor's own 64 bins, such as QuartzNet, have its own window too.
  const auto& shape = encoder.main_port().shape;
  if (shape && shape->size() == 3 && (*shape)[1] == 64) settings.features.add("window_ms", 20);
  settings.is_assumed = encoder.stated("vocab_size").empty();
  if (settings.is_assumed) return settings;
  const std::string normalise = encoder.stated("normalize_type");
  const bool is_plain = normalise.empty() || normalise == "NA";
  if (encoder.stated("is_giga_am") == "1" || (!is_plain && normalise != "per_feature"))
    fail("{}: the features that its metadata names cannot be computed", encoder.path());
  settings.features.add("unnormalized", is_plain);
  if (const auto count = parse_int(encoder.stated("vocab_size"))) settings.label_count = *count;
  return settings;
}

}  // namespace

std::string spaced_as_by_nemo(std::string_view sentence) {
  std::string spaced;
  for (const std::string_view character : characters_of(sentence)) {
    if (spaced.ends_with(' ') && is_punctuation(character)) spaced.pop_back();
    spaced += character;
  }
  return spaced;
}

bool is_from_nemo(const Networks& networks) { return networks.first().find({"audio_signal"}) != nullptr; }

NemoSettings nemo_settings_of(const Networks& networks, FileSystem& fs) {
  std::optional<NemoSettings> found;
  for (const std::string& name : networks.folder.empty() ? std::vector<std::string>() : fs.list(networks.folder)) {
    if (extension_of(name) != ".nemo" || name.starts_with('.')) continue;
    const std::string path = join_path(networks.folder, name);
    const Checkpoint archive = read_file(fs, path);
    if (!archive.origin_as<NemoOrigin>()) continue;
    const NemoSettings one = with_context(path, [&] { return settings_in_archive(*archive.origin_as<NemoOrigin>()); });
    if (found && (found->features != one.features || found->labels != one.labels || found->durations != one.durations))
      fail("{}: the .nemo archives there are of different models\n  hint: give the export a folder with its own only",
           networks.folder);
    found = one;
  }
  return found ? *found : settings_in_metadata(networks.first());
}

}  // namespace tensorkeep
