#include "tensorkeep/inference/speech/cmvn.h"

#include <cmath>

#include "containers/json.h"
#include "core/pattern.h"
#include "io/lines.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

Cmvn Cmvn::read(FileSystem& fs, const std::string& path) {
  static const Pattern kRow(R"re(\s*"?(.*?)"?\s*[\t,; ]\s*"?(\[[^\]]*\])"?[\s,;]*"?(\[[^\]]*\]))re");
  static const Pattern kList(R"(\[\s*[-\d])");
  static const Pattern kVariancesFirst(R"re((?i)[\t,;]\s*"?var\w*"?\s*[\t,;]\s*"?mean)re");
  const auto numbers = [](std::string_view list) {
    const Value parsed = parse_json(list);
    std::vector<double> values;
    for (const Value& item : parsed.items()) values.push_back(item.number());
    return values;
  };
  Cmvn cmvn;
  cmvn.path_ = path;
  bool variances_first = false;
  for_each_line(fs, path, [&](std::string_view line) {
    const auto row = kRow.match(line);
    if (!row && kList.search(line))
      damaged("the row that starts {} is not a speaker, a list of means and a list of variances",
              quote(line.substr(0, 20)));
    if (!row) {
      variances_first = variances_first || kVariancesFirst.search(line);
      return;
    }
    Moments& moments = cmvn.speakers_[std::string((*row)[1])] = {1, numbers((*row)[2]), numbers((*row)[3])};
    if (variances_first) std::swap(moments.mean, moments.variance);
    if (moments.mean.size() != moments.variance.size() ||
        !std::ranges::all_of(moments.variance, [](double variance) { return variance >= 0; }))
      damaged("the variances of {} are negative, or not as many as the means", quote((*row)[1]));
  });
  if (cmvn.speakers_.empty()) damaged("{}: it has no row of a speaker, a list of means and a list of variances", path);
  return cmvn;
}

std::string Cmvn::to_table() const {
  std::string table = "speaker\tmean\tvar\n";
  for (const auto& [speaker, moments] : speakers_)
    table +=
        text("{}\t{}\t{}\n", speaker, to_json(Value::list_of(moments.mean)), to_json(Value::list_of(moments.variance)));
  return table;
}

void Cmvn::add(const std::string& speaker, const Matrix& features) {
  if (speaker != "global") add("global", features);
  auto& [frames, mean, variance] = speakers_[speaker];
  mean.resize(features.columns);
  variance.resize(features.columns);
  for (std::size_t t = 0; t < features.rows; ++t) {
    ++frames;
    for (std::size_t i = 0; i < features.columns; ++i) {
      const double gap = features[t][i] - mean[i];
      mean[i] += gap / frames;
      variance[i] += (gap * (features[t][i] - mean[i]) - variance[i]) / frames;
    }
  }
}

const Cmvn::Moments& Cmvn::of(const std::string& speaker, std::size_t width) const {
  // FastSpeech 2's file has a row for each kind of feature instead.
  const char* everybody = speakers_.contains("mel") && !speakers_.contains("global") ? "mel" : "global";
  const auto found = speakers_.find(speakers_.contains(speaker) ? speaker : everybody);
  if (found == speakers_.end())
    fail<MismatchError>("{}: there are none for the speaker {}, and no global ones", path_, quote(speaker));
  if (found->second.mean.size() != width)
    fail<MismatchError>("{}: there are {} means, but the features are {} wide", path_, found->second.mean.size(),
                        width);
  return found->second;
}

void Cmvn::apply(const std::string& speaker, Matrix& features) const {
  const Moments& moments = of(speaker, features.columns);
  for (std::size_t at = 0; at < features.values.size(); ++at) {
    const std::size_t i = at % features.columns;
    features.values[at] =
        moments.variance[i] > 0
            ? static_cast<float>((features.values[at] - moments.mean[i]) / std::sqrt(moments.variance[i]))
            : 0;
  }
}

void Cmvn::undo(const std::string& speaker, Matrix& features) const {
  const Moments& moments = of(speaker, features.columns);
  for (std::size_t at = 0; at < features.values.size(); ++at) {
    const std::size_t i = at % features.columns;
    features.values[at] = static_cast<float>(features.values[at] * std::sqrt(moments.variance[i]) + moments.mean[i]);
  }
}

}  // namespace tensorkeep
