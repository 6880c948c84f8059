#include <set>

#include "containers/json.h"
#include "core/numbers.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "formats/keras/layers.h"
#include "formats/tfjs/tfjs.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tfjs {
namespace {

using keras::Layer;
using keras::LayerGraph;
using keras::Link;

/// Layers that TF.js computes as Keras does: their weights in order, and the settings that it understands.
struct Supported {
  std::string_view classes;
  std::string_view weights;
  std::string_view settings;
};

constexpr Supported kSupported[] = {
    {"InputLayer Flatten Add Multiply Average Maximum Minimum GlobalMaxPooling1D GlobalMaxPooling2D "
     "GlobalAveragePooling1D GlobalAveragePooling2D",
     "", ""},
    {"Dense", "kernel bias", "units activation use_bias"},
    {"Conv1D Conv2D Conv3D Conv2DTranspose", "kernel bias",
     "filters kernel_size strides padding dilation_rate activation use_bias"},
    {"DepthwiseConv2D", "depthwise_kernel bias", "kernel_size strides padding depth_multiplier activation use_bias"},
    {"SeparableConv2D", "depthwise_kernel pointwise_kernel bias",
     "filters kernel_size strides padding dilation_rate depth_multiplier activation use_bias"},
    {"MaxPooling1D MaxPooling2D MaxPooling3D AveragePooling1D AveragePooling2D AveragePooling3D", "",
     "pool_size strides padding"},
    {"BatchNormalization", "gamma beta moving_mean moving_variance", "axis momentum epsilon center scale"},
    {"LayerNormalization", "gamma beta", "axis epsilon center scale"},
    {"Embedding", "embeddings", "input_dim output_dim mask_zero input_length"},
    {"SimpleRNN GRU LSTM", "kernel recurrent_kernel bias",
     "units activation recurrent_activation use_bias return_sequences return_state go_backwards stateful"},
    {"Activation", "", "activation"},
    {"Masking", "", "mask_value"},
    {"ReLU", "", "max_value"},
    {"LeakyReLU", "", "alpha negative_slope"},
    {"ELU", "", ""},
    {"PReLU", "alpha", "shared_axes"},
    {"Softmax Concatenate", "", "axis"},
    {"Dot", "", "axes normalize"},
    {"Reshape", "", "target_shape"},
    {"Permute", "", "dims"},
    {"RepeatVector", "", "n"},
    {"ZeroPadding2D", "", "padding"},
    {"Cropping2D", "", "cropping"},
    {"UpSampling2D", "", "size"},
    {"Rescaling", "", "scale offset"},
    {"Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D GaussianDropout AlphaDropout", "", "rate"},
    {"GaussianNoise", "", "stddev"},
    {"Bidirectional", "", "merge_mode"},
    {"TimeDistributed", "", ""},
};

bool among(std::string_view words, std::string_view word) { return std::ranges::count(split(words, ' '), word) > 0; }

/// Whether leaving a setting out changes no prediction.
bool is_harmless(const std::string& name, const Value& setting) {
  static const Pattern kForTraining(
      R"((name|trainable|dtype|batch_(input_)?shape|\w+_(initializer|regularizer|constraint)|seed|noise_shape|(recurrent_)?dropout|unit_forget_bias|unroll|implementation|use_cudnn|synchronized|renorm_\w+|fused|layer|backward_layer|zero_output_for_mask|optional|input_dim)$)");
  static const Pattern kNeutral(
      R"re((data_format="channels_last"|interpolation="nearest"|groups=1|alpha=1(\.0)?|dilation_rate=\[1(,1)*\]|\w+=(null|false|0|0\.0))$)re");
  const std::string spelled = name + "=" + to_json(setting);
  return kForTraining.match(name) || (kNeutral.match(spelled) && !spelled.starts_with("alpha=0"));
}

/// DeepSpeech's activation, which TF.js lacks: a ReLU with this cap.
constexpr std::string_view kClippedRelu = "clipped_relu";
constexpr double kReluCap = 20;

/// The name of an activation. Empty for a function of the user's, which may have any name.
std::string function_in(const Value& setting) {
  const std::string name = setting["config"].str_or("");
  // The last is tf.nn.log_softmax.
  const bool is_known =
      setting["module"].str_or("").starts_with("keras") || name == kClippedRelu || name == "log_softmax_v2";
  return setting.str_or(is_known ? name : "");
}

/// The layer whose activation is clipped_relu: this one, or the one that it wraps. Else null.
Value clipping_layer(const Value& stored) {
  const Value& config = stored["config"];
  if (!config["layer"].is_null()) return clipping_layer(config["layer"]);
  return function_in(config["activation"]) == kClippedRelu ? stored : Value();
}

Tensor times(Tensor weight, double factor) {
  const SourcePtr floats = converted(weight.source, weight.dtype, DType::kFloat32, quote(weight.name));
  weight.dtype = DType::kFloat32;
  weight.source = decoded_source(floats->size(), [floats, factor] {
    std::string bytes = read_all(*floats);
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(float)) {
      const auto scaled = static_cast<float>(factor * load<float>(&bytes[at]));
      std::memcpy(&bytes[at], &scaled, sizeof scaled);
    }
    return bytes;
  });
  return weight;
}

class Translator {
 public:
  explicit Translator(const Checkpoint& model) : origin_(keras::require_model(model, "a TF.js model")) {
    for (const Tensor& tensor : model.tensors) tensors_.emplace(tensor.stored_name, &tensor);
    keras3_ =
        origin_.version.empty() ? contains(to_json(origin_.config), "\"batch_shape\"") : origin_.version[0] >= '3';
    if (origin_.version.empty() ? origin_.filing == keras::Filing::kByName : origin_.version.starts_with("1.")) {
      fail("a Keras 1 model cannot become a TF.js model: its layers and weight layouts differ");
    }
    visit(origin_.config, [&](const Value& value, const std::string&) {
      masks_ = masks_ || value["mask_zero"].truthy() || value["class_name"] == Value("Masking");
      return true;
    });
  }

  LayersModel run() {
    const Value model =
        translate_model(LayerGraph(origin_), origin_.config, origin_.config["config"]["name"].str_or("model"));
    check_layer_inputs(origin_);
    return {Value::map({{"keras_version", "2"}, {"backend", "tensorflow"}, {"model_config", model}}),
            std::move(weights_), has_clipped_relu_};
  }

 private:
  Value translate_model(LayerGraph graph, const Value& stored, const std::string& name) {
    if (graph.layers.empty())
      fail("the subclassed model {} has no graph of layers for TF.js", quote(stored["class_name"].str_or("")));
    // Keras 3 spells out the masks that TF.js passes along by itself.
    for (Layer& layer : graph.layers) {
      for (auto& call : layer.calls) {
        if (layer.is_operation() || call.size() < 2 || !contains(to_json(layer.entry["inbound_nodes"]), "\"mask\":{"))
          continue;
        std::erase_if(call, [&](const Link& link) { return masks_ && computes_mask(graph.layers[link.layer]); });
      }
    }
    const auto spelled = [&](const std::vector<Link>& links, bool with_arguments) {
      Value list = Value::list();
      for (const Link& link : links) {
        const Layer& layer = graph.layers[link.layer];
        list.push_back(Value::list({last_name_of(layer), link.call + (layer.is_model() ? 1 : 0), link.output}));
        if (with_arguments) list.items().back().push_back(Value::map());
      }
      return list;
    };
    const Value layers = Value::list();
    for (const std::size_t i : graph.needed_for(graph.outputs)) {
      const Layer& layer = graph.layers[i];
      const Value entry = with_context(text("layer {} ({})", quote(layer.name), printable(layer.class_name)),
                                       [&] { return translate(layer); });
      layers.push_back(entry);
      const Value follower = follower_of(layer);
      if (!follower.is_null()) layers.push_back(follower);
      if (graph.sequential) continue;
      entry.add("name", layer.name);
      entry.add("inbound_nodes", Value::list());
      for (std::size_t call = 0; call < layer.calls.size() && !layer.is_input(); ++call)
        entry["inbound_nodes"].push_back(spelled(layer.calls[call], true));
      if (follower.is_null()) continue;
      follower.add("name", last_name_of(layer));
      follower.add("inbound_nodes", Value::list());
      for (std::size_t call = 0; call < layer.calls.size(); ++call)
        follower["inbound_nodes"].push_back(Value::list({Value::list({layer.name, call, 0, Value::map()})}));
    }
    const Value config = Value::map({{"name", name}, {"layers", layers}});
    if (!graph.sequential) {
      config.add("input_layers", spelled(graph.inputs, false));
      config.add("output_layers", spelled(graph.outputs, false));
    } else if (const Value& first = layers.item(0)["config"];
               first["batch_input_shape"].is_null() && first["layers"].is_null()) {
      const Value& built_for = stored["config"]["build_input_shape"];
      if (built_for.is_null()) fail("the model {} does not say what shape its input has", quote(name));
      first.add("batch_input_shape", as_list(built_for));
    }
    return Value::map({{"class_name", graph.sequential ? "Sequential" : "Model"}, {"config", config}});
  }

  /// Of the layer that gives its output in TF.js.
  static std::string last_name_of(const Layer& layer) {
    return clipping_layer(layer.entry).is_null() ? layer.name : layer.name + "_clipped";
  }

  /// The layer that completes clipped_relu, or null. A recurrent layer feeds its activation back, so that cannot wait
  /// until afterwards: it works at 6 / 20 of the scale, where relu6 is the same function, and is then scaled up.
  static Value follower_of(const Layer& layer) {
    const Value clipping = clipping_layer(layer.entry);
    if (clipping.is_null()) return {};
    const bool is_recurrent = clipping["class_name"] == Value("SimpleRNN");
    const Value config = is_recurrent ? Value::map({{"scale", kReluCap / 6}}) : Value::map({{"max_value", kReluCap}});
    config.add("name", last_name_of(layer));
    return Value::map({{"class_name", is_recurrent ? "Rescaling" : "ReLU"}, {"config", config}});
  }

  /// Whether its inputs' weights are to be scaled for follower_of().
  bool works_at_smaller_scale(const Layer& layer) {
    const Value clipping = clipping_layer(layer.entry);
    if (clipping.is_null()) return false;
    has_clipped_relu_ = true;
    if (clipping["class_name"] != Value("SimpleRNN")) return false;
    const Value merge_mode = layer.config()["merge_mode"];
    const bool is_linear = layer.class_name != "Bidirectional" || among("sum concat ave", merge_mode.str_or(""));
    const bool is_given_state = std::ranges::any_of(layer.calls, [](const auto& call) { return call.size() > 1; });
    if (masks_ || !is_linear || is_given_state || clipping["config"]["return_state"].truthy())
      fail("TF.js has no clipped_relu, and with a mask, a state or this merge_mode nothing can stand in for it");
    return true;
  }

  Value translate(const Layer& layer) {
    static const Pattern kConstant(R"re("(_CONSTANT_VALUE|__numpy__|__tensor__)")re");
    static const Pattern kMask(R"re("mask":(\{|\["))re");
    const std::string calls = to_json(layer.entry["inbound_nodes"]);
    if (contains(calls, "\"training\":true")) fail("it is called in training mode, which TF.js would not repeat");
    if (kConstant.search(calls)) fail("it is given a constant, which a TF.js model cannot hold");
    if (!masks_ && kMask.search(calls)) fail("it is given a mask, which TF.js would not pass on");
    if (layer.is_model()) return translate_model(LayerGraph(origin_, layer), layer.entry, layer.name);
    std::vector<std::string> names;
    Value entry = translate_settings(layer.entry, layer.name + "/", names);
    if (names.size() != layer.weights.size())
      fail("it has {} weights, but TF.js expects {}", layer.weights.size(), names.size());
    require_mask_to_reach(layer);
    const bool is_scaled = works_at_smaller_scale(layer);
    for (std::size_t i = 0; i < names.size(); ++i) {
      const auto found = tensors_.find(layer.weights[i]);
      if (found == tensors_.end()) fail("it needs the weight {}", quote(layer.weights[i]));
      if (!used_names_.insert(names[i]).second)
        fail("another layer has the same name, and TF.js finds weights by name");
      const bool scales = is_scaled && !names[i].ends_with("/recurrent_kernel");
      weights_.push_back(scales ? times(*found->second, 6 / kReluCap) : *found->second);
      weights_.back().name = names[i];
    }
    return entry;
  }

  /// Also adds the names that TF.js gives the layer's weights.
  Value translate_settings(const Value& stored, const std::string& scope, std::vector<std::string>& names) const {
    const std::string class_name = stored.at("class_name").str();
    const Value& given = stored.at("config");
    const auto* supported =
        std::ranges::find_if(kSupported, [&](const Supported& row) { return among(row.classes, class_name); });
    if (supported == std::end(kSupported) ||
        !(stored["module"].str_or("keras").starts_with("keras") || stored["module"].str().starts_with("tf_keras"))) {
      fail("TF.js has no such layer\n  hint: --cut-at keeps the layers before it");
    }
    const Value config = Value::map({{"name", given["name"].str_or("layer")}});
    for (const auto& [key, setting] : given.entries()) {
      const std::string& name = key.str();
      if (name == "batch_shape" || name == "batch_input_shape") config.set("batch_input_shape", as_list(setting));
      if (among(supported->settings, name)) {
        if (!setting.is_null() || name == "merge_mode")
          config.set(name == "negative_slope" ? "alpha" : name, translate_setting(class_name, name, as_list(setting)));
      } else if (!is_harmless(name, as_list(setting))) {
        fail("TF.js does not support {}={}", printable(name), to_json(setting).substr(0, 80));
      }
    }
    if (class_name == "InputLayer")
      config.add("dtype", given["dtype"].str_or("").starts_with("int") ? "int32" : "float32");
    check_masking(class_name, given);
    for (const std::string_view weight : split(supported->weights, ' ')) {
      const auto off = [&](const char* setting) { return given[setting] == Value(false); };
      const bool absent = weight.empty() || (weight == "bias" && off("use_bias")) ||
                          (weight == "gamma" && off("scale")) || (weight == "beta" && off("center"));
      if (!absent) names.push_back(scope + std::string(weight));
    }
    if (class_name == "TimeDistributed") config.add("layer", translate_settings(given.at("layer"), scope, names));
    if (class_name == "Bidirectional") config.add("layer", translate_directions(given, scope, names));
    return Value::map(
        {{"class_name", class_name.starts_with("SpatialDropout") ? "Dropout" : class_name}, {"config", config}});
  }

  Value translate_directions(const Value& given, const std::string& scope, std::vector<std::string>& names) const {
    const Value& forward = given.at("layer");
    const std::string inner = forward["config"]["name"].str_or("layer");
    Value layer = translate_settings(forward, text("{}forward_{}/", scope, inner), names);
    const bool own_backward = !given["backward_layer"].is_null();
    const Value backward = translate_settings(own_backward ? given["backward_layer"] : forward,
                                              text("{}backward_{}/", scope, inner), names);
    backward["config"].set("name", inner);
    backward["config"].set("go_backwards", layer["config"]["go_backwards"]);
    if (backward != layer) fail("TF.js does not support a backward layer that differs from the forward one");
    if (masks_ && layer["config"]["return_sequences"].truthy())
      fail("TF.js treats masked steps of its sequences differently");
    return layer;
  }

  Value translate_setting(const std::string& class_name, const std::string& name, const Value& setting) const {
    const auto unsupported = [&] { fail("TF.js does not support {}={}", name, to_json(setting).substr(0, 80)); };
    if (name.ends_with("activation")) {
      const std::string function = function_in(setting);
      if (function == "silu") return "swish";
      if (function == "log_softmax" || function == "log_softmax_v2") return "log_softmax";
      if (function == kClippedRelu && name == "activation" && class_name != "GRU" && class_name != "LSTM")
        return class_name == "SimpleRNN" ? "relu6" : "linear";
      // Keras 3 gave hard_sigmoid another slope.
      if (!among("linear relu relu6 elu selu gelu swish mish tanh sigmoid softmax softplus softsign", function) &&
          (function != "hard_sigmoid" || keras3_))
        unsupported();
      return function;
    }
    if (name == "axis" && class_name == "BatchNormalization" && setting.is_sequence()) {
      if (setting.items().size() != 1) unsupported();
      return setting.item(0);
    }
    const bool dilated =
        name == "dilation_rate" && std::ranges::any_of(setting.is_sequence() ? setting.items() : std::vector{setting},
                                                       [](const Value& rate) { return rate != Value(1); });
    if (setting == Value("causal") || (dilated && (class_name == "Conv2DTranspose" || class_name == "Conv3D")) ||
        (class_name == "Rescaling" && !setting.is_number()) || (class_name == "Softmax" && !setting.is_number())) {
      unsupported();
    }
    return setting;
  }

  /// From Keras 3.16, a mask ends at the first recurrent layer. In TF.js it goes on.
  void require_mask_to_reach(const Layer& layer) {
    if (!masks_ || !among("SimpleRNN GRU LSTM Bidirectional", layer.class_name)) return;
    const auto version = split(origin_.version, '.');
    const bool loses_mask = keras3_ && version.size() > 1 && parse_int(version[1]) >= 16;
    if (loses_mask && has_masked_sequences_)
      fail("TF.js would give it a mask, which Keras {} does not", origin_.version);
    const Value& config = layer.class_name == "Bidirectional" ? layer.config()["layer"]["config"] : layer.config();
    if (config["return_sequences"].truthy()) has_masked_sequences_ = true;
  }

  void check_masking(const std::string& class_name, const Value& given) const {
    if (masks_ && (!among("InputLayer Masking Embedding Dense Dropout Activation ReLU SimpleRNN GRU LSTM Bidirectional",
                          class_name) ||
                   (given["zero_output_for_mask"].truthy() && given["return_sequences"].truthy()))) {
      fail("TF.js does not handle a mask here as Keras does");
    }
  }

  /// Keras wraps tuples and shapes, to get them back as such.
  static Value as_list(const Value& setting) {
    return transform(setting, [](const Value& value, const std::string&) -> std::optional<Value> {
      const std::string wrapper = value["class_name"].str_or("");
      if (wrapper != "__tuple__" && wrapper != "TensorShape") return std::nullopt;
      return as_list(value["items"].is_null() ? value["config"] : value["items"]);
    });
  }

  const keras::KerasOrigin& origin_;
  std::unordered_map<std::string_view, const Tensor*> tensors_;
  bool keras3_ = false;
  bool masks_ = false;
  bool has_masked_sequences_ = false;
  bool has_clipped_relu_ = false;
  std::vector<Tensor> weights_;
  std::set<std::string> used_names_;
};

}  // namespace

LayersModel layers_model_from_keras(const Checkpoint& model) { return Translator(model).run(); }

}  // namespace tensorkeep::tfjs
