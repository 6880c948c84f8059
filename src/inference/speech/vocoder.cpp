#include "tensorkeep/inference/speech/vocoder.h"

#include <cmath>

#include "inference/audio/spectrum.h"

namespace tensorkeep {
namespace {

/// Tacotron's: undoes the pre-emphasis, ends at the first 0.8 s below -40 dB, and brings the peak to full scale.
void finish_as_tacotron(std::vector<float>& samples, int rate) {
  for (std::size_t i = 1; i < samples.size(); ++i) samples[i] += 0.97F * samples[i - 1];
  const auto silence = static_cast<std::size_t>(0.8 * rate);
  float peak = 0.01F;
  for (std::size_t i = 0, quiet = 0; i < samples.size(); ++i) {
    peak = std::max(peak, std::abs(samples[i]));
    quiet = std::abs(samples[i]) < 0.01F && peak > 0.01F ? quiet + 1 : 0;
    if (quiet == silence) samples.resize(i - silence * 3 / 4);
  }
  for (float& sample : samples) sample /= peak;
}

}  // namespace

void Vocoder::read(Settings& settings) {
  settings.read("spectrogram", kind);
  const bool by_time = kind == "athena" || kind == "tacotron";
  if (!by_time && !kind.empty() && kind != "mel" && kind != "linear")
    fail("a spectrogram is mel, linear, athena or tacotron, not {}", quote(kind));
  if (by_time) rate = kind == "athena" ? 24000 : 20000;
  if (kind == "athena") iterations = 64;
  settings.read("sample_rate", rate, 1000);
  if (by_time) framing = {0, static_cast<std::size_t>(rate / 20), static_cast<std::size_t>(rate / 80)};
  settings.read("window", framing.window, 2);
  settings.read("hop", framing.hop, 1);
  framing.fft_size = kind == "tacotron" ? 2048 : std::bit_ceil(framing.window);
  settings.read("fft_size", framing.fft_size, 2);
  settings.read("low_hz", low_hz);
  settings.read("high_hz", high_hz);
  settings.read("iterations", iterations);
  settings.read("cmvn", cmvn);
}

std::vector<float> Vocoder::samples(Matrix spectrogram, const std::string& speaker, FileSystem& fs) const {
  if (kind.empty())
    fail(
        "nothing says what the spectrogram's numbers mean\n  hint: give --spectrogram: mel, linear, athena or "
        "tacotron");
  if (!cmvn.empty()) Cmvn::read(fs, cmvn).undo(speaker, spectrogram);
  for (float& value : spectrogram.values) {
    if (kind == "mel") value = std::exp(value);
    // Athena's features are of 16-bit samples.
    if (kind == "athena") value = std::pow(10.0F, value) / 32768;
    // 0 to 1 stands for -80 to 20 dB, and amplitudes are sharpened by a power of 1.5.
    if (kind == "tacotron") value = std::pow(10.0F, 1.5F * (100 * std::clamp(value, 0.0F, 1.0F) - 80) / 20);
    if (!(value >= 0 && value < 1e15F))
      fail("the spectrogram holds NaN, or values that are not those of the kind {}", quote(kind));
  }
  if (kind == "mel" || kind == "athena")
    spectrogram = unfiltered(spectrogram, mel_filters(spectrogram.columns, framing.fft_size, rate, low_hz,
                                                      high_hz > 0 ? high_hz : rate / 2.0));
  std::vector<float> sound = griffin_lim(spectrogram, framing, iterations);
  if (kind == "tacotron") finish_as_tacotron(sound, rate);
  return sound;
}

}  // namespace tensorkeep
