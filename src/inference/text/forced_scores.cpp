#include "inference/text/forced_scores.h"

#include "tensorkeep/core/text.h"
#include "tensorkeep/search/scores.h"

namespace tensorkeep {
namespace {

bool is_about_target(const Port& port) { return mentions(port.name, {"target", "label", "decoder", "tgt"}); }

Tensor sequence_for(const Port& port, const std::vector<int>& ids) {
  Tensor tensor = id_tensor(port.name, {ids});
  if (port.shape && port.shape->size() == 1) tensor.shape = {std::ssize(ids)};
  return tensor;
}

}  // namespace

ForcedScorer::ForcedScorer(Network& graph, int start) : graph_(graph), start_(start) {
  std::vector<const Port*> sequences;
  for (const Port& port : graph.ports()) {
    if (!mentions(port.name, {"len", "mask"})) sequences.push_back(&port);
  }
  std::ranges::stable_partition(sequences, [](const Port* port) { return is_about_target(*port); });
  const bool is_pair = sequences.size() == 2 && is_about_target(*sequences[0]) && !is_about_target(*sequences[1]);
  if ((sequences.size() != 1 && !is_pair) || sequences[0]->dtype == DType::kString)
    fail<MismatchError>(
        "{}: to score, it must take the ids of the targets, and perhaps of the inputs\n  hint: with "
        "--feed, give the first the role targets",
        graph.path());
  target_ = sequences[0];
  if (is_pair) source_ = sequences[1];
  // The first row can depend on the first token only if that is not the token which it predicts.
  const Matrix one = logits({2, 1}, {1, 1});
  const Matrix other = logits({2, 1}, {2, 1});
  shifts_targets_ = std::ranges::equal(one[0], other[0]);
}

Matrix ForcedScorer::logits(const std::vector<int>& source, const std::vector<int>& target) const {
  std::vector<Tensor> inputs{sequence_for(*target_, target)};
  if (source_) inputs.push_back(sequence_for(*source_, source));
  for (const Port& port : graph_.ports()) {
    const std::size_t length = (source_ && !is_about_target(port) ? source : target).size();
    if (mentions(port.name, {"len"}))
      inputs.push_back(integer_tensor(port.name, {1}, {static_cast<std::int64_t>(length)}));
    if (mentions(port.name, {"attention_mask"})) inputs.push_back(id_tensor(port.name, {std::vector(length, 1)}));
  }
  const std::vector<Tensor> outputs = graph_.run(inputs);
  const Tensor& output = graph_.main_output(outputs, {"logits", "prob", "score"});
  Matrix rows = matrix_of(output);
  if (!is_float(output.dtype) || rows.rows != target.size())
    fail<MismatchError>(
        "{}: it gives {} {} for {}, and not a row of logits for each\n  hint: a graph with its search inside cannot "
        "score",
        graph_.path(), name_of(output.dtype), to_string(output.shape), count_of(target.size(), "token"));
  return rows;
}

double ForcedScorer::log_probability(const std::vector<int>& source, const std::vector<int>& target) const {
  std::vector<int> given = target;
  if (!shifts_targets_) {
    given.insert(given.begin(), start_);
    given.pop_back();
  }
  const Matrix scores = log_probabilities(logits(source, given));
  double total = 0;
  for (std::size_t i = 0; i < target.size(); ++i) {
    if (!fits(target[i], 1, scores.columns))
      fail<MismatchError>("{}: it has {} classes, and the vocabulary has the id {}", graph_.path(), scores.columns,
                          target[i]);
    total += scores[i][target[i]];
  }
  return total;
}

}  // namespace tensorkeep
