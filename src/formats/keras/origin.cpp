#include <set>

#include "containers/json.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "formats/keras/layers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::keras {
namespace {

using Kind = Value::Kind;

/// Keras 1 and 2 do not say where a class came from, so theirs are listed here.
bool is_built_in_class(std::string_view name) {
  static const Pattern kBuiltIn(
      R"((?x)(Sequential|Functional|Model|InputLayer|Dense|EinsumDense|Activation|ActivityRegularization|Lambda|Masking|Embedding
        |Flatten|Reshape|Permute|RepeatVector|Identity|Merge|Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot
        |(Separable|Depthwise|Atrous)?Conv(olution)?[123]D(Transpose)?|Deconvolution[23]D|LocallyConnected[12]D
        |(Global)?(Max|Average)Pooling[123]D|(Cropping|UpSampling|ZeroPadding|SpatialDropout|ConvLSTM)[123]D
        |(Gaussian|Alpha)?Dropout|GaussianNoise|(Batch|Layer|Group|Unit|Spectral|RMS)?Normalization
        |RNN|(SimpleRNN|GRU|LSTM)(Cell)?|CuDNN(GRU|LSTM)|StackedRNNCells|Bidirectional|TimeDistributed(Dense)?|Highway|MaxoutDense
        |(Leaky|P|Thresholded|S)?ReLU|ELU|Softmax|(Additive|MultiHead|GroupedQuery)?Attention|TFOpLambda|SlicingOpLambda|TensorFlowOpLayer
        |Rescaling|Resizing|CenterCrop|Random[A-Z]\w+|TextVectorization|(String|Integer)Lookup|Hashing|CategoryEncoding|Discretization
        |Zeros|Ones|Constant|Orthogonal|TruncatedNormal|VarianceScaling|(Glorot|He|Lecun)(Normal|Uniform)
        |L1L2|L1|L2|MaxNorm|MinMaxNorm|NonNeg|UnitNorm|Policy|\w*DTypePolicy|TensorShape|__\w+__)$)");
  return kBuiltIn.match(name).has_value();
}

bool is_built_in_activation(std::string_view name) {
  static const Pattern kBuiltIn(
      R"((linear|relu6?|leaky_relu|[cgs]?elu|glu|silu|swish|mish|tanh|(hard_|log_|sparse_)?sigmoid|hard_(silu|swish|tanh)|(log_)?softmax|softplus|softsign|exponential|squareplus|sparsemax|sparse_plus|\w+_shrink|threshold)$)");
  return kBuiltIn.match(name).has_value();
}

Value custom_objects(const Value& config) {
  std::set<std::string> names;
  visit(config, [&](const Value& value, const std::string& path) {
    if (path.ends_with("inbound_nodes") || path.ends_with("compile_config/optimizer")) return false;
    if (value.is(Kind::kString) && path.ends_with("activation") && !is_built_in_activation(value.str()))
      names.insert(value.str());
    const std::string class_name = value["class_name"].str_or("");
    const std::string module = value["module"].str_or("");
    if (class_name.empty() || module.starts_with("keras") || module.starts_with("tf_keras")) return true;
    if (class_name == "function") {
      names.insert(value["config"].str_or(class_name));
    } else if (!is_built_in_class(class_name)) {
      names.insert(value["registered_name"].str_or(class_name));
    }
    return true;
  });
  return Value::list_of(names);
}

}  // namespace

const Hdf5Node* KerasOrigin::find(std::string_view path) const {
  const auto found = std::ranges::find(nodes, path, &Hdf5Node::path);
  return found == nodes.end() ? nullptr : &*found;
}

std::vector<std::string> KerasOrigin::names_in(std::string_view group, const std::string& attribute) const {
  const Hdf5Node* node = find(group);
  if (!node) return {};
  if (const Hdf5Array* whole = node->attribute(attribute)) return whole->strings;
  std::vector<std::string> names;
  for (int i = 0; const Hdf5Array* part = node->attribute(attribute + std::to_string(i)); ++i) {
    names.insert(names.end(), part->strings.begin(), part->strings.end());
  }
  return names;
}

Value KerasOrigin::describe() const {
  Value facts = Value::map();
  if (!version.empty()) facts.add("keras_version", version);
  if (config.is_null()) return facts;
  std::unordered_map<std::string_view, std::uint64_t> counts;
  for (const Hdf5Node& node : nodes) counts[node.path] = node.dataset ? element_count(node.dataset->shape) : 0;
  const LayerGraph graph(*this);
  const Value table = Value::list();
  const Value with_code = Value::list();
  for (const Layer& layer : graph.layers) {
    std::uint64_t parameters = 0;
    for (const std::string& weight : layer.weights) parameters += counts[weight];
    const Value inputs = Value::list();
    for (const auto& call : layer.calls) {
      for (const Link& link : call) inputs.push_back(graph.layers[link.layer].name);
    }
    table.push_back(Value::map(
        {{"name", layer.name}, {"class", layer.class_name}, {"parameters", parameters}, {"inputs", inputs}}));
  }
  visit(config, [&](const Value& value, const std::string&) {
    const std::string class_name = value["class_name"].str_or("");
    if (class_name == "Lambda" || class_name.ends_with(">Lambda"))
      with_code.push_back(value["config"]["name"].str_or("lambda"));
    return true;
  });
  facts.add("layers", table);
  facts.add("custom_objects", custom_objects(config));
  facts.add("lambda_layers", with_code);
  return facts;
}

const KerasOrigin& require_model(const Checkpoint& checkpoint, std::string_view purpose) {
  const auto* origin = checkpoint.origin_as<KerasOrigin>();
  if (!origin || origin->config.is_null()) {
    fail("{}: {} needs a Keras model with its architecture{}", checkpoint.path, purpose,
         origin ? ", and this file holds only weights\n  hint: name the JSON file with --architecture" : "");
  }
  return *origin;
}

}  // namespace tensorkeep::keras
