#include "inference/text/classification.h"

#include "tensorkeep/core/text.h"
#include "tensorkeep/inference/networks/network.h"
#include "tensorkeep/search/scores.h"

namespace tensorkeep {

Value classification(const std::string& input, std::span<float> scores, std::string_view output, const Value& config) {
  if (scores.empty() || std::ranges::any_of(scores, [](float score) { return std::isnan(score); }))
    fail("the scores of {} are empty, or hold NaN", quote(input));
  const std::string problem = config["problem_type"].str_or("");
  const bool are_logits = !config.is_null() || mentions(output, {"logit"});
  const bool are_final = !are_logits && mentions(output, {"prob", "sigmoid"}) &&
                         std::ranges::all_of(scores, [](float score) { return score >= 0 && score <= 1; });
  const auto label = [&](std::size_t id) { return config["id2label"][std::to_string(id)].str_or(std::to_string(id)); };
  const auto by_label = [&] {
    Value all = Value::map();
    for (std::size_t id = 0; id < scores.size(); ++id) all.add(label(id), double{scores[id]});
    return all;
  };
  // One number of no stated kind may be a logit, a probability or a rating.
  if (problem == "regression" || (scores.size() == 1 && !are_logits && !are_final))
    return Value::map({{"text", input}, {"values", by_label()}});

  const std::string likeliest = label(std::ranges::max_element(scores) - scores.begin());
  const bool independent = scores.size() == 1 || problem == "multi_label_classification" ||
                           (are_final && (mentions(output, {"sigmoid"}) || !are_probabilities(scores)));
  if (!independent) (are_logits ? log_softmax : to_log_probabilities)(scores, scores);
  for (float& score : scores) score = !independent ? std::exp(score) : are_final ? score : 1 / (1 + std::exp(-score));
  Value result = Value::map({{"text", input}, {"label", likeliest}, {"probabilities", by_label()}});
  if (!independent || scores.size() == 1) return result;
  const Value labels = Value::list();
  for (std::size_t id = 0; id < scores.size(); ++id) {
    if (scores[id] > 0.5F) labels.push_back(label(id));
  }
  result.add("labels", labels);
  return result;
}

}  // namespace tensorkeep
