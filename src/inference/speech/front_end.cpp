#include "tensorkeep/inference/speech/front_end.h"

#include <numeric>

#include "inference/audio/features.h"
#include "inference/speech/nemo_settings.h"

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

void require_filters_to_fit(const FbankOptions& options) {
  constexpr std::size_t kLongestWindow = 1 << 16;
  if (!(options.low_hz < options.highest_hz() && options.highest_hz() <= options.rate / 2.0))
    fail("filter banks from {:g} to {:g} Hz do not fit a rate of {}", options.low_hz, options.highest_hz(),
         options.rate);
  const std::size_t window = options.samples_in(options.window_ms);
  if (window < 2 || window > kLongestWindow || options.bins > kLongestWindow)
    fail("a window has 2 to {} samples, and at most as many bins, not {} and {}", kLongestWindow, window, options.bins);
}

/// The settings of the features that a model's files describe. Empty if they do not.
Value features_stated_by(const Networks& networks, FileSystem& fs) {
  if (is_from_nemo(networks)) {
    Value features = nemo_settings_of(networks, fs).features;
    features.add("front_end", "nemo");
    return features;
  }
  if (networks.first().stated("model_author") == "k2-fsa") return Value::map({{"front_end", "icefall"}});
  const Value described = extractor_in(networks, fs);
  if (described.is_null()) return Value::map();
  Value features = Value::map({{"sample_rate", described["sampling_rate"]}});
  const std::string type = described["feature_extractor_type"].str_or("Wav2Vec2FeatureExtractor");
  if (networks.computes_features) {
    features.add("front_end", "raw");
  } else if (type == "WhisperFeatureExtractor") {
    features.add("front_end", "whisper");
    features.add("bins", described.at("feature_size"));
  } else if (type == "Wav2Vec2FeatureExtractor") {
    features.add("front_end", described["do_normalize"] != Value(false) ? "raw-normalised" : "raw");
  } else {
    features.add("front_end", type);
  }
  return features;
}

}  // namespace

const std::vector<std::string>& FrontEnd::names() {
  static const std::vector<std::string> kNames{"raw",  "raw-normalised", "fbank",       "athena", "icefall",
                                               "nemo", "mfcc",           "spectrogram", "whisper"};
  return kNames;
}

void FrontEnd::read(Settings& settings) {
  given = Value::map();
  for (const char* setting : {"front_end", "sample_rate", "delta_delta", "bins", "window_ms", "hop_ms", "low_hz",
                              "high_hz", "fft_size", "unnormalized"}) {
    if (!settings.take(setting).is_null()) given.add(setting, settings.take(setting));
  }
  settings.read("front_end", name);
  if (name == "athena") fbank.low_hz = 60;
  if (name == "nemo") fbank.low_hz = 0;
  if (name == "icefall") {
    fbank.high_hz = -400;
    fbank.snip_edges = false;
  }
  at_own_rate = name == "athena" && given["sample_rate"].is_null();
  const auto only_for = [&](bool takes_them, Names settings_of_some, const char* which) {
    for (const std::string_view setting : settings_of_some) {
      if (given[setting].truthy() && !takes_them && !name.empty())
        fail("only {} --{}", which, replace_all(setting, "_", "-"));
    }
  };
  only_for(is_fbank() || name == "nemo", {"window_ms", "hop_ms", "low_hz", "high_hz"},
           "the front ends fbank, athena, icefall and nemo take");
  only_for(is_fbank(), {"delta_delta"}, "the front ends fbank, athena and icefall take");
  only_for(name == "nemo", {"fft_size", "unnormalized"}, "the front end nemo takes");
  settings.read("sample_rate", fbank.rate, 1000);
  settings.read("delta_delta", delta_delta);
  settings.read("bins", fbank.bins, 1);
  settings.read("window_ms", fbank.window_ms, 1);
  settings.read("hop_ms", fbank.hop_ms, 1);
  settings.read("low_hz", fbank.low_hz);
  settings.read("high_hz", fbank.high_hz, INT32_MIN);
  settings.read("fft_size", fft_size, 2);
  normalises = !given["unnormalized"].truthy();
  settings.read("segment_seconds", segment_seconds, 1);
}

void FrontEnd::complete(const Networks& networks, FileSystem& fs) {
  const Value stated = features_stated_by(networks, fs);
  const std::string own_name = stated["front_end"].str_or("");
  const bool is_known = std::ranges::count(names(), own_name) > 0;
  if (name.empty() && !own_name.empty() && !is_known)
    fail("{}: the features of {} cannot be computed", networks.path, quote(own_name));
  // Other samples may be meant, but another toolkit's filter banks only look right.
  if (!name.empty() && name != own_name && (own_name == "icefall" || own_name == "nemo" || networks.computes_features))
    fail("{}: it takes the front end {}, not {}\n  hint: leave out --front-end", networks.path, own_name, name);
  if (name.empty() || name == own_name) {
    for (const auto& [setting, value] : given.entries()) stated.set(setting.str(), value);
    Settings settings(stated);
    read(settings);
  }
  if (std::ranges::count(names(), name) == 0)
    fail("{}: {}\n  hint: give --front-end: {}", networks.path,
         name.empty() ? "it does not say which features it was trained on" : "there is no front end " + quote(name),
         join(names(), ", "));
  if (name == "whisper") segment_seconds = std::min(segment_seconds, 30.0);
  if (name == "whisper" && fbank.rate != 16000)
    fail("Whisper's features are of samples at 16000 Hz, not {}", fbank.rate);
  const auto& shape = networks.first().main_port().shape;
  if (is_fbank() && shape && shape->size() == 4 && shape->back() == kDeltaChannels) delta_delta = true;
  if (fbank.bins > 0 || (!is_fbank() && time_axis() == 1)) return;
  const std::size_t axis = time_axis() == 2 ? 1 : 2;
  if (!shape || shape->size() <= axis || (*shape)[axis] <= 0)
    fail("{}: it does not say how many bins it takes\n  hint: give --bins", networks.path);
  fbank.bins = (*shape)[axis];
}

Matrix FrontEnd::features(std::vector<float> samples) const {
  // Convolutions need some frames to work on.
  samples.resize(std::max<std::size_t>(samples.size(), fbank.rate / 10));
  if (name == "mfcc") return deepspeech_mfcc(samples, fbank.rate);
  if (name == "spectrogram") return deepspeech_spectrogram(samples, fbank.rate);
  if (name == "whisper") return whisper_features(samples, fbank.bins);
  FbankOptions options = fbank;
  if (at_own_rate) options.high_hz = std::min(options.high_hz, fbank.rate / 2.0);
  if (!name.starts_with("raw")) require_filters_to_fit(options);
  if (name == "nemo") {
    Matrix mel = nemo_features(samples, options, fft_size);
    if (normalises) normalise_columns(mel);
    return mel;
  }
  if (name.starts_with("raw")) {
    if (name != "raw") standardise(samples);
    Matrix column(samples.size(), 1);
    column.values = std::move(samples);
    return column;
  }
  // Kaldi's samples are 16-bit numbers, and Lhotse's lie between -1 and 1.
  const float scale = name == "icefall" ? 1 : 32768;
  for (float& sample : samples) sample *= scale;
  Matrix energies = kaldi_energies(samples, options);
  const float floor = name == "athena" ? 1e-12F : std::numeric_limits<float>::epsilon();
  for (float& energy : energies.values) energy = std::log(std::max(energy, floor));
  return delta_delta ? with_deltas(energies) : energies;
}

Tensor FrontEnd::input_from(const Matrix& features) const {
  if (time_axis() == 2) {
    const Shape by_bin{1, static_cast<std::int64_t>(features.columns), static_cast<std::int64_t>(features.rows)};
    return float_tensor("", by_bin, transposed(features).values);
  }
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
