#include <numeric>

#include "inference/networks/transducers.h"
#include "inference/speech/nemo_settings.h"
#include "inference/speech/recogniser.h"

namespace tensorkeep {
namespace {

std::size_t context_of(const Network& decoder) {
  constexpr std::int64_t kLongestContext = 64;
  const auto& shape = decoder.main_port().shape;
  const std::int64_t size =
      parse_int(decoder.stated("context_size")).value_or(shape && shape->size() == 2 ? shape->back() : 0);
  if (size < 1 || size > kLongestContext)
    fail("{}: it does not say how many tokens it takes, from 1 to {}\n  hint: icefall's have a context_size",
         decoder.path(), kLongestContext);
  return size;
}

class TransducerRecogniser final : public Recogniser {
 public:
  explicit TransducerRecogniser(const RecogniserParts& parts)
      : networks_(parts.networks),
        time_axis_(parts.options.front_end.time_axis()),
        is_recurrent_(is_from_nemo(networks_)) {
    const DecodeOptions decoding = with_own_labels(parts);
    const Vocabulary labels = decoding.read_labels(*parts.context.fs);
    search_.beam = static_cast<std::size_t>(decoding.beam.value_or(1));
    search_.durations = parts.options.durations;
    if (!is_recurrent_ && !networks_.decoder) fail("{}: it has a joiner, but no decoder", networks_.path);
    if (!is_recurrent_) search_.start_length = context_of(*networks_.decoder);
    const std::vector<int> first_state{0};
    const std::unique_ptr<Transducer> probed = transducer_for(parts.probe, 0);
    if (probed->frames() == 0) fail("{}: its encoder gives no frame for a second of audio", networks_.path);
    const std::size_t width = probed->join(first_state, 0, 1).columns;
    if (is_recurrent_) read_nemo_settings(nemo_settings_of(networks_, *parts.context.fs), labels, width);
    if (search_.durations.size() >= width) fail("{}: its joiner has only {} classes", networks_.path, width);
    vocabulary_ = with_context(decoding.labels.empty() ? networks_.path : decoding.labels, [&] {
      return labels.fitted_to(width - search_.durations.size(), decoding.blank, parts.context);
    });
    if (!is_recurrent_) search_.ignored = vocabulary_.find({"<unk>"});
  }

  Heard recognise(const Tensor& input) override {
    const std::unique_ptr<Transducer> model = transducer_for(input, *vocabulary_.blank());
    return {transducer_search(*model, vocabulary_, search_), model->frames()};
  }

 private:
  void read_nemo_settings(const NemoSettings& settings, const Vocabulary& labels, std::size_t width) {
    search_.tokens_per_frame = settings.tokens_per_frame;
    if (search_.durations.empty()) search_.durations = settings.durations;
    if (!search_.durations.empty() || width <= settings.label_count.value_or(labels.size()) + 1) return;
    if (!settings.label_count)
      fail<MismatchError>(
          "{}: there are {}, but its joiner has {} classes\n  hint: for a TDT model, give --durations, such as "
          "0,1,2,3,4; or put its .nemo archive beside it",
          networks_.path, count_of(labels.size(), "label"), width);
    // sherpa-onnx's exports do not record them, and it takes them to be these.
    search_.durations.resize(width - *settings.label_count - 1);
    std::iota(search_.durations.begin(), search_.durations.end(), 0);
  }

  std::unique_ptr<Transducer> transducer_for(const Tensor& input, int blank) const {
    Network& encoder = networks_.first();
    const std::vector<Tensor> outputs = encoder.run_on(input, {}, time_axis_);
    Matrix frames = matrix_of(encoder.main_output(outputs, kMemoryNames));
    if (is_recurrent_) return recurrent_transducer(networks_, without_padding(transposed(frames), outputs), blank);
    return stateless_transducer(networks_, without_padding(std::move(frames), outputs), search_.start_length, blank);
  }

  Networks networks_;
  std::size_t time_axis_;
  bool is_recurrent_;
  Vocabulary vocabulary_;
  TransducerOptions search_;
};

}  // namespace

std::unique_ptr<Recogniser> make_transducer(const RecogniserParts& parts) {
  return std::make_unique<TransducerRecogniser>(parts);
}

}  // namespace tensorkeep
