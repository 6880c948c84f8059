#include "inference/networks/transducers.h"

#include <map>

namespace tensorkeep {
namespace {

std::int64_t as_size(std::size_t count) { return static_cast<std::int64_t>(count); }

/// The joiner's inputs for the encoder's output and for the decoder's, by their names or else their order.
std::pair<std::string, std::string> joiner_inputs(const Network& joiner) {
  const auto& ports = joiner.ports();
  if (ports.size() != 2)
    fail<MismatchError>("{}: it has {}, where a joiner takes the encoder's output and the decoder's", joiner.path(),
                        count_of(ports.size(), "input"));
  const bool is_swapped = mentions(ports[1].name, {"enc"});
  return {ports[is_swapped ? 1 : 0].name, ports[is_swapped ? 0 : 1].name};
}

class StatelessTransducer final : public Transducer {
 public:
  StatelessTransducer(const Networks& networks, Matrix encoded, std::size_t context, int blank)
      : decoder_(*networks.decoder),
        joiner_(*networks.joiner),
        inputs_(joiner_inputs(joiner_)),
        encoded_(std::move(encoded)) {
    std::vector<int> start(context, -1);
    start.back() = blank;
    number_of(std::move(start));
  }

  std::size_t frames() const override { return encoded_.rows; }

  int after(int state, int token) override {
    std::vector<int> context(states_[state].context.begin() + 1, states_[state].context.end());
    context.push_back(token);
    return number_of(std::move(context));
  }

  Matrix join(std::span<const int> states, std::size_t first_frame, std::size_t count) override {
    run_decoder_on_new(states);
    const auto frames = std::span(encoded_.values).subspan(first_frame * encoded_.columns, count * encoded_.columns);
    std::vector<float> heard;
    std::vector<float> predicted;
    for (const int state : states) {
      const std::vector<float>& output = states_[state].output;
      heard.insert(heard.end(), frames.begin(), frames.end());
      for (std::size_t i = 0; i < count; ++i) predicted.insert(predicted.end(), output.begin(), output.end());
    }
    const std::int64_t rows = as_size(states.size() * count);
    const std::int64_t width = std::ssize(predicted) / rows;
    const std::vector<Tensor> outputs =
        joiner_.run({float_tensor(inputs_.first, {rows, as_size(encoded_.columns)}, std::move(heard)),
                     float_tensor(inputs_.second, {rows, width}, std::move(predicted))});
    return matrix_of(joiner_.main_output(outputs, {"logit"}));
  }

 private:
  struct State {
    std::vector<int> context;
    /// Empty until it is needed.
    std::vector<float> output;
  };

  int number_of(std::vector<int> context) {
    const auto [found, is_new] = numbers_.try_emplace(context, states_.size());
    if (is_new) states_.push_back({std::move(context)});
    return found->second;
  }

  void run_decoder_on_new(std::span<const int> states) {
    std::vector<int> fresh;
    std::vector<std::vector<int>> contexts;
    for (const int state : states) {
      if (!states_[state].output.empty()) continue;
      fresh.push_back(state);
      contexts.push_back(states_[state].context);
    }
    if (fresh.empty()) return;
    const std::vector<Tensor> outputs = decoder_.run({id_tensor(decoder_.main_port().name, contexts)});
    const Matrix rows = matrix_of(decoder_.main_output(outputs, {"out"}));
    if (rows.rows != fresh.size())
      fail<MismatchError>("{}: it gives {} rows for {}", decoder_.path(), rows.rows, count_of(fresh.size(), "context"));
    for (std::size_t i = 0; i < fresh.size(); ++i) states_[fresh[i]].output.assign(rows[i].begin(), rows[i].end());
  }

  Network& decoder_;
  Network& joiner_;
  std::pair<std::string, std::string> inputs_;
  Matrix encoded_;
  std::vector<State> states_;
  std::map<std::vector<int>, int> numbers_;
};

class RecurrentTransducer final : public Transducer {
 public:
  RecurrentTransducer(const Networks& networks, Matrix encoded, int blank)
      : decoder_(networks.decoder ? *networks.decoder : *networks.joiner),
        joiner_(*networks.joiner),
        encoded_(std::move(encoded)) {
    State start{.token = blank};
    // The names of the states are accidents of tracing.
    for (const Port& port : decoder_.ports()) {
      if (mentions(port.name, {"target", "encoder"})) continue;
      Shape shape = port.shape.value_or(Shape());
      if (shape.size() != 3 || shape[0] < 0 || shape[2] < 0)
        fail<MismatchError>("{}: its input {} is not a state of a known size", decoder_.path(), quote(port.name));
      shape[1] = 1;
      start.memory_before.push_back(float_tensor(port.name, shape, std::vector<float>(element_count(shape))));
    }
    states_.push_back(std::move(start));
  }

  std::size_t frames() const override { return encoded_.rows; }

  int after(int state, int token) override {
    states_.push_back({.token = token, .memory_before = states_[state].memory_after});
    return static_cast<int>(states_.size()) - 1;
  }

  Matrix join(std::span<const int> states, std::size_t first_frame, std::size_t count) override {
    Matrix frames(count, encoded_.columns);
    std::copy_n(encoded_[first_frame].begin(), frames.values.size(), frames.values.begin());
    const Tensor heard =
        float_tensor("encoder_outputs", {1, as_size(frames.columns), as_size(count)}, transposed(frames).values);
    Matrix all;
    for (const int number : states) {
      const Matrix logits = matrix_of(logits_for(states_[number], heard));
      all.values.insert(all.values.end(), logits.values.begin(), logits.values.end());
      all.resize(all.rows + logits.rows, logits.columns);
    }
    return all;
  }

 private:
  struct State {
    int token = 0;
    /// Named as the decoder's inputs. The second is set once the decoder has run.
    std::vector<Tensor> memory_before;
    std::vector<Tensor> memory_after;
    std::optional<Tensor> output;
  };

  /// Gives the decoder's first output. Its last ones are the new states.
  Tensor run_decoder_on(State& state, const Tensor& heard) {
    std::vector<Tensor> inputs = state.memory_before;
    inputs.insert(inputs.end(),
                  {heard, integer_tensor("targets", {1, 1}, {state.token}), integer_tensor("target_length", {1}, {1})});
    const std::vector<Tensor> outputs = decoder_.run(inputs);
    const std::size_t count = state.memory_before.size();
    if (outputs.size() <= count) fail<MismatchError>("{}: it does not give its {} states", decoder_.path(), count);
    state.memory_after.assign(outputs.end() - as_size(count), outputs.end());
    for (std::size_t i = 0; i < count; ++i) state.memory_after[i].name = state.memory_before[i].name;
    return outputs[0];
  }

  Tensor logits_for(State& state, Tensor heard) {
    if (&decoder_ == &joiner_) return run_decoder_on(state, heard);
    if (!state.output) state.output = run_decoder_on(state, heard);
    std::tie(heard.name, state.output->name) = joiner_inputs(joiner_);
    return joiner_.run({heard, *state.output}).at(0);
  }

  Network& decoder_;
  Network& joiner_;
  Matrix encoded_;
  std::vector<State> states_;
};

}  // namespace

std::unique_ptr<Transducer> stateless_transducer(const Networks& networks, Matrix encoded, std::size_t context,
                                                 int blank) {
  return std::make_unique<StatelessTransducer>(networks, std::move(encoded), context, blank);
}

std::unique_ptr<Transducer> recurrent_transducer(const Networks& networks, Matrix encoded, int blank) {
  return std::make_unique<RecurrentTransducer>(networks, std::move(encoded), blank);
}

}  // namespace tensorkeep
