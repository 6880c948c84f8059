#include "inference/networks/steps.h"

namespace tensorkeep {

const Port& history_port(const Network& decoder) {
  if (decoder.ports().size() == 1) return decoder.ports()[0];
  for (const Port& port : decoder.ports()) {
    if (mentions(port.name, {"history", "token", "target", "prefix", "label", "ids", "frames"}) &&
        !mentions(port.name, {"len", "mask"}))
      return port;
  }
  const auto is_counter = [](const Port& port) { return mentions(port.name, {"len", "step"}); };
  if (std::ssize(decoder.ports()) - std::ranges::count_if(decoder.ports(), is_counter) == 1)
    return *std::ranges::find_if_not(decoder.ports(), is_counter);
  fail<MismatchError>(
      "{}: it is not clear which input takes the tokens so far\n  hint: with --feed, give it the role tokens",
      decoder.path());
}

std::vector<Tensor> run_decoder(Network& decoder, const std::vector<Tensor>& encoded, Tensor history) {
  const std::vector<std::size_t> copies(history.shape[0], 0);
  const auto for_each_row = [&](const Port& port, std::int64_t number) {
    return integer_tensor(port.name, {history.shape[0]}, std::vector(copies.size(), number));
  };
  history.name = history_port(decoder).name;
  std::vector<Tensor> inputs{history};
  for (const Port& port : decoder.ports()) {
    if (port.name == history.name) continue;
    const auto memory = [&] { return &decoder.main_output(encoded, kMemoryNames); };
    const auto same =
        std::ranges::find_if(encoded, [&](const Tensor& output) { return port.name.ends_with(output.name); });
    const bool is_counter = mentions(port.name, {"step", "len"});
    if (encoded.empty() && !is_counter) continue;
    const Tensor* given = same != encoded.end()           ? &*same
                          : mentions(port.name, {"mask"}) ? find_output(encoded, {"mask"})
                          : is_counter                    ? nullptr
                                                          : memory();
    if (given) {
      inputs.push_back(gathered(*given, copies));
      inputs.back().name = port.name;
    } else if (port.name == "deploy_decoder_memory_mask") {
      // Athena's mask is 1 for padding, and there is none.
      inputs.push_back(float_tensor(port.name, {history.shape[0], 1, 1, memory()->shape[1]},
                                    std::vector<float>(copies.size() * memory()->shape[1])));
    } else if (is_counter) {
      const bool of_memory = !encoded.empty() && mentions(port.name, {"memory", "encoder", "input", "source"});
      inputs.push_back(port.shape && port.shape->empty() && !of_memory
                           ? integer_tensor(port.name, {}, {history.shape[1]})
                           : for_each_row(port, (of_memory ? memory()->shape : history.shape)[1]));
    }
  }
  return decoder.run(inputs);
}

Step graph_step(std::shared_ptr<Network> decoder, std::vector<std::vector<Tensor>> encoded,
                std::vector<std::vector<int>> prompts) {
  encoded.resize(prompts.size());
  const bool one_at_a_time = std::ranges::any_of(decoder->ports(), [](const Port& port) {
    return port.shape && !port.shape->empty() && port.shape->front() == 1;
  });
  return [=, decoder = std::move(decoder), encoded = std::move(encoded), prompts = std::move(prompts)](
             const std::vector<Prefix>& prefixes, Matrix& scores) {
    for (std::size_t first = 0, end = 0; first < prefixes.size(); first = end) {
      const std::size_t input = prefixes[first].input;
      std::vector<std::vector<int>> rows;
      for (; end < prefixes.size() && prefixes[end].input == input && (rows.empty() || !one_at_a_time); ++end)
        std::ranges::copy(prefixes[end].tokens, std::back_inserter(rows.emplace_back(prompts[input])));
      const std::vector<Tensor> outputs = run_decoder(*decoder, encoded[input], id_tensor("", rows));
      const Matrix logits = matrix_of(decoder->main_output(outputs, {"logits", "prob", "score"}));
      scores.resize(prefixes.size(), logits.columns);
      // There is a row for the last position, or one for each.
      for (std::size_t i = 0; i < rows.size(); ++i)
        to_log_probabilities(logits[(i + 1) * (logits.rows / rows.size()) - 1], scores[first + i]);
    }
  };
}

}  // namespace tensorkeep
