#include "tensorkeep/inference/speech/front_end.h"

#include <numeric>

#include "inference/audio/features.h"

namespace tensorkeep {
namespace {

void standardise(std::vector<float>& samples) {
  const auto count = static_cast<double>(samples.size());
  const double mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
  const double variance = std::transform_reduce(samples.begin(), samples.end(), 0.0, std::plus(),
                                                [&](float sample) { return (sample - mean) * (sample - mean); }) /
                          count;
  for (float& sample : samples) sample = static_cast<float>((sample - mean) / std::sqrt(variance + 1e-7));
}

/// The middle of the quietest `width` samples in the last third.
std::size_t quiet_moment(std::span<const float> samples, std::size_t width) {
  std::pair<double, std::size_t> quietest{HUGE_VAL, samples.size()};
  for (std::size_t at = samples.size() * 2 / 3; at + width <= samples.size(); at += width / 4) {
    const auto part = samples.subspan(at, width);
    quietest = std::min(quietest, {std::inner_product(part.begin(), part.end(), part.begin(), 0.0), at + width / 2});
  }
  return quietest.second;
}

}  // namespace

void FrontEnd::read(Settings& settings) {
  settings.read("front_end", name);
  if (name == "athena") fbank.low_hz = 60;
  settings.read("sample_rate", fbank.rate, 1000);
  for (const char* setting : {"window_ms", "hop_ms", "low_hz", "high_hz", "delta_delta"}) {
    if (settings.take(setting).truthy() && !is_fbank())
      fail("only the front ends fbank and athena take --{}", replace_all(setting, "_", "-"));
  }
  settings.read("delta_delta", delta_delta);
  settings.read("bins", fbank.bins, 1);
  settings.read("window_ms", fbank.window_ms, 1);
  settings.read("hop_ms", fbank.hop_ms, 1);
  settings.read("low_hz", fbank.low_hz);
  settings.read("high_hz", fbank.high_hz);
  settings.read("segment_seconds", segment_seconds, 1);
}

void FrontEnd::complete(const Networks& networks, FileSystem& fs) {
  const std::string file =
      name.empty() ? networks.find_file(fs, {"preprocessor_config.json", "processor_config.json"}) : "";
  if (!file.empty()) {
    const Value whole = read_description(fs, file);
    const Value& described = whole["feature_extractor"].is_null() ? whole : whole["feature_extractor"];
    const std::string type = described["feature_extractor_type"].str_or("Wav2Vec2FeatureExtractor");
    if (type != "Wav2Vec2FeatureExtractor" && type != "WhisperFeatureExtractor")
      fail("{}: the features of {} cannot be computed", file, quote(type));
    name = type == "WhisperFeatureExtractor"           ? "whisper"
           : described["do_normalize"] != Value(false) ? "raw-normalised"
                                                       : "raw";
    if (described["sampling_rate"].is_number()) fbank.rate = static_cast<int>(described["sampling_rate"].integer());
    if (name == "whisper") fbank.bins = described.at("feature_size").integer();
  }
  const std::vector<std::string> known{"raw", "raw-normalised", "fbank", "athena", "mfcc", "spectrogram", "whisper"};
  if (std::ranges::count(known, name) == 0)
    fail("{}: {}\n  hint: give --front-end: {}", networks.path,
         name.empty() ? "it does not say which features it was trained on" : "there is no front end " + quote(name),
         join(known, ", "));
  if (name == "whisper") segment_seconds = std::min(segment_seconds, 30.0);
  const auto& shape = networks.first().main_port().shape;
  if (is_fbank() && shape && shape->size() == 4 && shape->back() == kDeltaChannels) delta_delta = true;
  if (fbank.bins > 0 || (!is_fbank() && name != "whisper")) return;
  const std::size_t axis = name == "whisper" ? 1 : 2;
  if (!shape || shape->size() <= axis || (*shape)[axis] <= 0)
    fail("{}: it does not say how many bins it takes\n  hint: give --bins", networks.path);
  fbank.bins = (*shape)[axis];
}

Matrix FrontEnd::features(std::vector<float> samples, const Runtime& runtime) const {
  // Convolutions need some frames to work on.
  samples.resize(std::max<std::size_t>(samples.size(), fbank.rate / 10));
  if (name == "mfcc") return deepspeech_mfcc(samples, fbank.rate);
  if (name == "spectrogram") return deepspeech_spectrogram(samples, fbank.rate);
  if (name == "whisper") return whisper_features(samples, fbank.bins);
  if (name.starts_with("raw")) {
    if (name != "raw") standardise(samples);
    Matrix column(samples.size(), 1);
    column.values = std::move(samples);
    return column;
  }
  if (!runtime.fbank) fail("the runtime cannot compute filter banks");
  for (float& sample : samples) sample *= 32768;
  Matrix energies = runtime.fbank(samples, fbank);
  const float floor = name == "athena" ? 1e-12F : std::numeric_limits<float>::epsilon();
  for (float& energy : energies.values) energy = std::log(std::max(energy, floor));
  return delta_delta ? with_deltas(energies) : energies;
}

Tensor FrontEnd::input_from(const Matrix& features) const {
  const std::int64_t channels = delta_delta ? kDeltaChannels : 1;
  Shape shape{1, static_cast<std::int64_t>(features.rows)};
  if (features.columns > 1) shape.push_back(static_cast<std::int64_t>(features.columns) / channels);
  if (delta_delta) shape.push_back(channels);
  return float_tensor("", shape, features.values);
}

void FrontEnd::for_each_segment(const AudioStream& stream,
                                const std::function<void(std::vector<float>)>& action) const {
  const auto longest = static_cast<std::size_t>(segment_seconds * fbank.rate);
  std::vector<float> pending;
  for (std::vector<float> block; !(block = stream()).empty();) {
    pending.insert(pending.end(), block.begin(), block.end());
    while (pending.size() > longest) {
      const auto end = pending.begin() +
                       static_cast<std::ptrdiff_t>(quiet_moment(std::span(pending).first(longest), fbank.rate / 5));
      action({pending.begin(), end});
      pending.erase(pending.begin(), end);
    }
  }
  if (!pending.empty()) action(std::move(pending));
}

}  // namespace tensorkeep
