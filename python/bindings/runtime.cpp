// The library's Runtime, over the modules tensorkeep._models and tensorkeep._runtime.

#include <nanobind/stl/map.h>

#include "bindings.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::python {
namespace {

using ReadOnlyArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

nb::object runtime_function(const char* name) { return nb::module_::import_("tensorkeep._runtime").attr(name); }

nb::bytes as_bytes(const std::string& path) { return nb::bytes(path.data(), path.size()); }

/// The dtypes that cross without a copy, as a decoder's cache must at every step.
constexpr std::array<std::pair<DType, nb::dlpack::dtype>, 5> kSharedDTypes{
    {{DType::kFloat32, nb::dtype<float>()},
     {DType::kInt64, nb::dtype<std::int64_t>()},
     {DType::kInt32, nb::dtype<std::int32_t>()},
     {DType::kBool, nb::dtype<bool>()},
     {DType::kFloat16, {static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16, 1}}}};

nb::object to_numpy(const Tensor& tensor) {
  const auto shared = std::ranges::find(kSharedDTypes, tensor.dtype, [](const auto& row) { return row.first; });
  if (shared == kSharedDTypes.end() || !tensor.source->resident())
    return runtime_function("only_array")(Checkpoint{.tensors = {tensor}});
  const nb::capsule owner(new SourcePtr(tensor.source),
                          [](void* source) noexcept { delete static_cast<SourcePtr*>(source); });
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  return nb::ndarray<nb::numpy, nb::ro>(tensor.source->resident(), shape.size(), shape.data(), owner, nullptr,
                                        shared->second)
      .cast();
}

Tensor from_numpy(const std::string& name, const nb::handle& given) {
  ReadOnlyArray array;
  const bool is_plain = nb::try_cast(given, array, false);
  const auto shared =
      std::ranges::find_if(kSharedDTypes, [&](const auto& row) { return is_plain && row.second == array.dtype(); });
  if (shared != kSharedDTypes.end()) {
    return {.name = name,
            .dtype = shared->first,
            .shape = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
            .source = borrowed_source({static_cast<const std::byte*>(array.data()), array.nbytes()},
                                      std::make_shared<ReadOnlyArray>(array))};
  }
  Tensor tensor = nb::cast<Checkpoint>(nb::module_::import_("tensorkeep._pack").attr("pack")(given)).tensors.at(0);
  tensor.name = name;
  return tensor;
}

/// Python makes a thread's state whenever the GIL is taken, and frees it after, which costs as much as a small
/// network's run. This keeps the state until the thread ends.
class KeptThreadState {
 public:
  KeptThreadState() {
    if (PyGILState_GetThisThreadState()) return;
    PyGILState_Ensure();
    state_ = PyEval_SaveThread();
  }
  KeptThreadState(const KeptThreadState&) = delete;
  KeptThreadState& operator=(const KeptThreadState&) = delete;
  ~KeptThreadState() {
    if (!state_) return;
    PyEval_RestoreThread(state_);
    PyGILState_Release(PyGILState_UNLOCKED);
  }

 private:
  PyThreadState* state_ = nullptr;
};

void keep_thread_state() { thread_local const KeptThreadState kState; }

class PythonModel final : public Model {
 public:
  explicit PythonModel(nb::object model)
      : model_(shared_object(std::move(model))), is_thread_safe_(nb::cast<bool>(model_->attr("is_thread_safe"))) {}

  std::vector<Port> inputs() const override {
    const nb::gil_scoped_acquire gil;
    std::vector<Port> ports;
    for (const nb::handle port : nb::object(model_->attr("inputs"))) {
      const auto dtype = nb::cast<std::optional<std::string>>(port.attr("dtype"));
      ports.push_back({nb::cast<std::string>(port.attr("name")),
                       dtype ? std::optional(parse_dtype(*dtype)) : std::nullopt,
                       nb::cast<std::optional<Shape>>(port.attr("shape")), nb::cast<std::string>(port.attr("tensor"))});
    }
    return ports;
  }

  std::map<std::string, std::string> metadata() const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::map<std::string, std::string>>(nb::dict(model_->attr("metadata")));
  }

  bool is_thread_safe() const override { return is_thread_safe_; }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs) override {
    // The larger frameworks have state of their own in a thread, which may be gone by its end.
    if (is_thread_safe_) keep_thread_state();
    const nb::gil_scoped_acquire gil;
    const nb::dict feeds;
    for (const Tensor& input : inputs) feeds[to_str(input.name)] = to_numpy(input);
    std::vector<Tensor> outputs;
    for (const auto [name, array] : nb::cast<nb::dict>((*model_)(feeds)))
      outputs.push_back(from_numpy(nb::cast<std::string>(name), array));
    return outputs;
  }

 private:
  std::shared_ptr<nb::object> model_;
  bool is_thread_safe_;
};

class PythonTokenizer final : public Tokenizer {
 public:
  explicit PythonTokenizer(nb::object tokenizer) : tokenizer_(shared_object(std::move(tokenizer))) {}

  std::vector<int> encode(std::string_view sentence, bool framed) const override {
    if (!is_utf8(sentence)) fail("the text is not UTF-8");
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::vector<int>>(tokenizer_->attr("encode")(sentence, framed));
  }

  std::string decode(std::span<const int> ids) const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(tokenizer_->attr("decode")(std::vector(ids.begin(), ids.end())));
  }

 private:
  std::shared_ptr<nb::object> tokenizer_;
};

class PythonLanguageModel final : public LanguageModel {
 public:
  explicit PythonLanguageModel(const nb::object& model)
      : model_(shared_object(model)), words_(nb::cast<std::vector<std::string>>(model.attr("words"))) {}

  const std::vector<std::string>& words() const override { return words_; }

  Scored score(State state, int word) const override {
    const nb::gil_scoped_acquire gil;
    const auto [log_probability, next] = nb::cast<std::pair<float, State>>(model_->attr("score")(state, word));
    return {log_probability, next};
  }

 private:
  std::shared_ptr<nb::object> model_;
  std::vector<std::string> words_;
};

std::unique_ptr<Model> load_model(const std::string& path, const ModelOptions& options) {
  using nb::literals::operator""_a;
  const nb::gil_scoped_acquire gil;
  return model_from(nb::module_::import_("tensorkeep._models")
                        .attr("load_for_core")(as_bytes(path), as_bytes(options.checkpoint), options.without_rewrites,
                                               "device"_a = options.device, "threads"_a = options.threads,
                                               "signature"_a = options.signature, "inputs"_a = options.inputs,
                                               "outputs"_a = options.outputs));
}

ModelParts load_pretrained(const std::string& folder, const std::string& extractor, const ModelOptions& options) {
  const nb::gil_scoped_acquire gil;
  return parts_from(nb::module_::import_("tensorkeep._pretrained")
                        .attr("load")(as_bytes(folder), as_bytes(extractor), options.device, options.threads));
}

AudioStream open_audio_part(const std::string& path, int rate, double start, double end) {
  const nb::gil_scoped_acquire gil;
  return audio_stream_from(runtime_function("audio_blocks")(as_bytes(path), rate, start, end));
}

int audio_rate(const std::string& path) {
  const nb::gil_scoped_acquire gil;
  const nb::object rate = runtime_function("audio_rate")(as_bytes(path));
  if (nb::isinstance<nb::str>(rate)) throw Error(nb::cast<std::string>(rate));
  return nb::cast<int>(rate);
}

}  // namespace

std::unique_ptr<Model> model_from(nb::object model) { return std::make_unique<PythonModel>(std::move(model)); }

ModelParts parts_from(const nb::handle& parts) {
  ModelParts models;
  for (const auto [name, model] : nb::cast<nb::dict>(parts))
    models[nb::cast<std::string>(name)] = model_from(nb::borrow(model));
  return models;
}

AudioStream audio_stream_from(nb::object iterator) {
  return [blocks = shared_object(std::move(iterator))] {
    const nb::gil_scoped_acquire gil;
    const nb::object block = blocks->attr("__next__")();
    if (nb::isinstance<nb::str>(block)) throw Error(nb::cast<std::string>(block));
    return matrix_from(block).values;
  };
}

Matrix matrix_from(const nb::handle& array) { return matrix_of(from_numpy("the array", array)); }

nb::object array_of(std::vector<float> values) {
  const Shape shape{std::ssize(values)};
  return to_numpy(float_tensor("", shape, std::move(values)));
}

Runtime python_runtime() {
  return {.load_model = load_model,
          .open_audio = [](const std::string& path, int rate) { return open_audio_part(path, rate, 0, HUGE_VAL); },
          .load_tokenizer =
              [](const std::string& path) {
                const nb::gil_scoped_acquire gil;
                return std::make_shared<PythonTokenizer>(runtime_function("open_tokenizer")(as_bytes(path)));
              },
          .load_kenlm =
              [](const std::string& path) {
                const nb::gil_scoped_acquire gil;
                return std::make_shared<PythonLanguageModel>(runtime_function("KenLM")(as_bytes(path)));
              },
          .audio_rate = audio_rate,
          .open_audio_part = open_audio_part,
          .load_pretrained = load_pretrained};
}

}  // namespace tensorkeep::python
