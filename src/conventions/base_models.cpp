#include "conventions/base_models.h"

#include <algorithm>
#include <map>

#include "conventions/peft_settings.h"
#include "conventions/wrappers.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Words that come and go between versions: "language_model.model.layers" is "model.language_model.layers".
constexpr std::string_view kFillerWords[] = {"model", "language_model", "text_model", "vision_model"};

/// The names of a model of Transformers start with one of these, or with its type, if it has a head.
constexpr std::string_view kFirstWords[] = {"model", "transformer", "bert", "roberta", "lm_head"};
/// No model's names start with these.
constexpr std::string_view kWordsOfTrainings[] = {"net", "network", "student"};

/// A model's names start with these only if its configuration has such a tower.
constexpr std::string_view kWordsForEncoders[] = {"backbone", "encoder", "base", "base_model"};

/// The names of a model without a head may start with these.
constexpr std::string_view kFirstWordsWithoutHead[] = {"embeddings", "text_model", "vision_model", "vision_encoder"};

/// "deberta" is that of the type "deberta_v2" too.
bool is_word_of_type(std::string_view word, std::string_view type) {
  return word == type || (type.starts_with(word) && type[word.size()] == '_');
}

/// Up to the first later word that a model's own names start with. Empty if there is none.
std::string_view start_before_model(std::string_view name, std::string_view type) {
  const auto words = split(name, '.');
  const auto is_first_word = [&](std::string_view word) {
    return is_word_of_type(word, type) || std::ranges::count(kFirstWords, word) > 0;
  };
  // A training may call its attribute by the type's first word: "gpt.gpt_neox.", or "xlm.roberta.".
  const bool has_model_second = words.size() > 1 && is_first_word(words[1]);
  if (words[0] == type || (is_word_of_type(words[0], type) && !has_model_second)) return "";
  std::size_t length = 0;
  for (const std::string_view word : words) {
    if (length > 0 && is_first_word(word)) return name.substr(0, length);
    length += word.size() + 1;
  }
  const bool is_of_training = words.size() > 1 && std::ranges::count(kWordsOfTrainings, words[0]) > 0;
  return is_of_training ? name.substr(0, words[0].size() + 1) : "";
}

/// The one first word of all names, if a model without a head follows it. Should that word be a head's own for its
/// model after all, the loader puts it back.
std::string start_before_headless_model(const Checkpoint& model, std::string_view type) {
  bool is_followed = false;
  std::string_view first;
  for (const Tensor& tensor : model.tensors) {
    const auto words = split(tensor.name, '.');
    if (!first.empty() && words[0] != first) return "";
    first = words[0];
    // In Mamba's "backbone.embeddings.weight", that is a layer.
    if (words.size() > 3 && std::ranges::count(kFirstWordsWithoutHead, words[1]) > 0) is_followed = true;
  }
  const bool is_its_own = first == type || std::ranges::count(kFirstWordsWithoutHead, first) > 0 ||
                          (first != "model" && std::ranges::count(kFirstWords, first) > 0);
  return is_followed && !is_its_own ? text("{}.", first) : "";
}

bool has_tower(const Value& config, std::string_view word) {
  return !config[word].is_null() || !config[text("{}_config", word)].is_null();
}

/// What a training calls a model without a head, which it has put beside a head of its own: "backbone.".
std::string start_beside_own_head(const Checkpoint& model, const Value& config) {
  for (const std::string_view word : kWordsForEncoders) {
    if (has_tower(config, word)) continue;
    if (model.find(text("{}.embeddings.word_embeddings.weight", word)) ||
        model.find(text("{}.embeddings.cls_token", word)))
      return text("{}.", word);
  }
  return "";
}

/// What Transformers renames as it loads, in this order.
constexpr std::pair<std::string_view, std::string_view> kRenamedOnLoad[] = {
    {".attention.attention.query.", ".attention.q_proj."},  // ViT, DINOv2, AST and their like
    {".attention.attention.key.", ".attention.k_proj."},
    {".attention.attention.value.", ".attention.v_proj."},
    {".attention.self.query.", ".attention.q_proj."},  // Swin
    {".attention.self.key.", ".attention.k_proj."},
    {".attention.self.value.", ".attention.v_proj."},
    {".attention.output.dense.", ".attention.o_proj."},
    {".intermediate.dense.", ".mlp.fc1."},
    {".output.dense.", ".mlp.fc2."},
    {".embed_out.", ".lm_head."},               // GPT-NeoX
    {".block_sparse_moe.", ".mlp."},            // Mixtral
    {".backbone.conv_encoder.", ".backbone."},  // DETR
};

constexpr std::string_view kEmbeddings[] = {"shared",          "embed_tokens",   "wte",
                                            "word_embeddings", "tok_embeddings", "embed_in"};

struct Head {
  /// What shows it: a tensor that the file has, or the type of the model.
  std::string_view sign;
  std::string_view weight;
  /// The name under which the sign, a bias, is tied too.
  std::string_view bias;
};

constexpr Head kHeads[] = {
    {"cls.predictions.bias", "cls.predictions.decoder.weight", "cls.predictions.decoder.bias"},  // BERT
    {"lm_head.bias", "lm_head.decoder.weight", "lm_head.decoder.bias"},                          // RoBERTa
    {"vocab_projector.bias", "vocab_projector.weight"},                                          // DistilBERT
    {"generator_lm_head.bias", "generator_lm_head.weight"},                                      // ELECTRA
    {"decoder.bias", "decoder.weight"},                                                          // ModernBERT
    {"whisper", "proj_out.weight"},
    {"moonshine", "proj_out.weight"},
    {"biogpt", "output_projection.weight"},
    {"gpt_neox", "embed_out.weight"},
};

constexpr std::string_view kConv1dLayers[] = {"c_attn", "q_attn", "c_proj", "c_fc"};
constexpr std::string_view kClassifiers[] = {"score", "classifier", "classifier.out_proj", "classifier.1"};

/// An adapter's task, and how the classes for it end.
constexpr std::pair<std::string_view, std::string_view> kTaskClasses[] = {{"SEQ_CLS", "ForSequenceClassification"},
                                                                          {"TOKEN_CLS", "ForTokenClassification"},
                                                                          {"QUESTION_ANS", "ForQuestionAnswering"}};

bool is_weight_of(std::string_view name, std::string_view layer) {
  return text(".{}", name).ends_with(text(".{}.weight", layer));
}

bool is_weight_of_any(std::string_view name, std::span<const std::string_view> layers) {
  return std::ranges::any_of(layers, [&](std::string_view layer) { return is_weight_of(name, layer); });
}

/// Of an encoder's and a decoder's, the head is tied to the decoder's.
const Tensor* input_embedding_of(const Checkpoint& base) {
  for (const std::string_view layer : kEmbeddings) {
    const Tensor* found = nullptr;
    for (const Tensor& tensor : base.tensors) {
      if (tensor.shape.size() == 2 && is_weight_of(tensor.name, layer) && (!found || contains(tensor.name, "decoder.")))
        found = &tensor;
    }
    if (found) return found;
  }
  return nullptr;
}

std::string class_of(const Value& config) {
  const Value& classes = config["architectures"];
  return classes.is_sequence() && !classes.items().empty() ? classes.item(0).str_or("") : "";
}

/// Nothing if it does not say.
std::optional<bool> says_it_ties(const Value& config) {
  const Value& outer = config["tie_word_embeddings"];
  const Value& inner = config["text_config"]["tie_word_embeddings"];
  if (outer.is_null() && inner.is_null()) return std::nullopt;
  return outer.truthy() || inner.truthy();
}

void set_everywhere(Value& config, std::string_view key, const Value& value) {
  if (!config["text_config"].is(Value::Kind::kMap)) return config.set(key, value);
  const Value inner = config["text_config"].shallow_copy();
  inner.set(key, value);
  config.set("text_config", inner);
  if (!config[key].is_null() || value.is(Value::Kind::kBool)) config.set(key, value);
}

void set_labels(Value& config, std::int64_t count) {
  if (std::ssize(config["id2label"].entries()) == count) return;
  const Value names = Value::map();
  const Value numbers = Value::map();
  for (std::int64_t label = 0; label < count; ++label) {
    names.add(std::to_string(label), text("LABEL_{}", label));
    numbers.add(text("LABEL_{}", label), label);
  }
  config.set("id2label", names);
  config.set("label2id", numbers);
  config.erase("num_labels");
}

}  // namespace

std::vector<std::string> comparable_forms(const std::string& name) {
  std::string plain = "." + with_todays_norm_names(name);
  for (const std::string_view word : kFillerWords) {
    while (contains(plain, text(".{}.", word))) plain = replace_all(plain, text(".{}.", word), ".");
  }
  std::string renamed = plain;
  for (const auto& [stored, loaded] : kRenamedOnLoad) renamed = replace_all(renamed, stored, loaded);
  if (renamed == plain && !contains(plain, ".encoder.layer.")) return {plain.substr(1)};
  // ViT's blocks move too, and DINOv2's do not.
  return {plain.substr(1), renamed.substr(1), replace_all(renamed, ".encoder.layer.", ".layers.").substr(1)};
}

std::vector<std::string> weight_names_of(const std::string& module) {
  if (module.empty()) return {"weight"};
  // kohya's names have no dots.
  const std::string plain = contains(module, ".") ? module : replace_all(module, "text_model_", "");
  return {module + ".weight", module + ".in_proj_weight", plain + ".weight"};
}

bool is_vocabulary_weight(std::string_view name) {
  return is_weight_of_any(name, kEmbeddings) || is_weight_of(name, "lm_head") ||
         std::ranges::any_of(
             kHeads, [&](const Head& head) { return name == head.weight || name == head.sign || name == head.bias; });
}

bool task_has_language_head(const Value& adapter_config) {
  return adapter_config["task_type"].str_or("").ends_with("_LM");
}

bool is_unused_language_head(std::string_view name, const Value& adapter_config) {
  return !adapter_config["task_type"].is_null() && !task_has_language_head(adapter_config) &&
         is_vocabulary_weight(name) && !is_weight_of_any(name, kEmbeddings);
}

EmbeddingTies embedding_ties(const Checkpoint& base, const Value& config, bool needs_head) {
  const Tensor* embedding = input_embedding_of(base);
  const std::optional<bool> stated = says_it_ties(config);
  if (!embedding || config.is_null()) return {};
  EmbeddingTies found{.ties = {{embedding->name}}};
  // T5 scales its outputs if the setting is on, and shares the embedding of its two stacks even if it is off.
  found.has_setting = std::ranges::none_of(base.tensors, [](const Tensor& tensor) {
    return contains(tensor.name, ".SelfAttention.relative_attention_bias");
  });
  if (is_weight_of(embedding->name, "shared") && (stated.value_or(true) || !found.has_setting)) {
    const std::string trunk = embedding->name.substr(0, embedding->name.rfind("shared"));
    found.ties[0].push_back(trunk + "encoder.embed_tokens.weight");
    found.ties[0].push_back(trunk + "decoder.embed_tokens.weight");
  }
  const std::string type = config["model_type"].str_or("");
  const auto* known = std::ranges::find_if(kHeads, [&](const Head& head) {
    const bool is_plain_bias = head.sign == "lm_head.bias" && !base.find("lm_head.dense.weight");
    return head.sign == type || (base.find(head.sign) && !is_plain_bias);
  });
  const bool is_inside_language_model = embedding->name.starts_with("language_model.model.");
  const Head head = known != std::end(kHeads)
                        ? *known
                        : Head{"", is_inside_language_model ? "language_model.lm_head.weight" : "lm_head.weight"};
  const Tensor* stored_head = base.find(head.weight);
  // Where the default is not to tie, the file has a head with other values.
  if (stated == false && (stored_head || found.has_setting)) return found;
  static const Pattern kGenerating(R"(.*(CausalLM|LMHead\w*|ConditionalGeneration|DoubleHeadsModel)$)");
  static const Pattern kMasked(R"(.*For(MaskedLM|PreTraining)$)");
  if (stored_head || base.find(head.sign) || needs_head || kGenerating.match(class_of(config))) {
    found.ties[0].emplace_back(head.weight);
    if (!head.bias.empty()) found.ties.push_back({std::string(head.sign), std::string(head.bias)});
  } else {
    found.has_unknown_head = kMasked.match(class_of(config)).has_value();
  }
  return found;
}

TransposedLayers::TransposedLayers(const Checkpoint& base, const Value& adapter_config)
    : flag_(adapter_config["fan_in_fan_out"].truthy()) {
  const auto widening = std::ranges::find_if(base.tensors, [](const Tensor& tensor) {
    return tensor.shape.size() == 2 && tensor.shape[0] != tensor.shape[1] && is_weight_of(tensor.name, "c_fc");
  });
  if (widening == base.tensors.end()) return;
  const Tensor* bias = base.find(without_suffix(widening->name, "weight") + "bias");
  has_conv1d_ = bias ? bias->shape == Shape{widening->shape[1]} : widening->shape[0] < widening->shape[1];
}

bool TransposedLayers::includes(std::string_view weight) const {
  return has_conv1d_ ? *has_conv1d_ && is_weight_of_any(weight, kConv1dLayers) : flag_;
}

std::string foreign_start_of_names(const Checkpoint& model, const Value& config) {
  const std::string type = replace_all(config["model_type"].str_or(""), "-", "_");
  // A model that brings its own code may have any names.
  if (type.empty() || !config["auto_map"].is_null()) return "";
  std::map<std::string_view, std::size_t> counts;
  for (const Tensor& tensor : model.tensors) {
    if (const std::string_view start = start_before_model(tensor.name, type); !start.empty()) ++counts[start];
  }
  if (counts.empty()) {
    const std::string start = start_before_headless_model(model, type);
    return start.empty() ? start_beside_own_head(model, config) : start;
  }
  const std::string_view start =
      std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })->first;
  // A model of several models has theirs inside it: Llava's "language_model.model.", or ColPali's "vlm.model.".
  const bool has_towers = std::ranges::any_of(config.entries(), [](const Value::Entry& entry) {
    return entry.second.is(Value::Kind::kMap) && !entry.second["model_type"].is_null();
  });
  const std::string_view word = start.substr(0, start.find('.'));
  if (has_tower(config, word)) return "";
  // It is itself a wrapper around Gemma 3.
  if (type == "shieldgemma2" && start == "model.") return "";
  const auto with_start =
      std::ranges::count_if(model.tensors, [&](const Tensor& tensor) { return tensor.name.starts_with(start); });
  const bool is_foreign =
      has_towers ? with_start == std::ssize(model.tensors) : 2 * with_start > std::ssize(model.tensors);
  return is_foreign ? std::string(start) : "";
}

std::string_view lacking_from_classifier(const Value& config, const Checkpoint& merged, const Value& adapter_config) {
  if (adapter_config["task_type"] != Value("SEQ_CLS") || config["model_type"].is_null()) return "";
  const auto has = [&](std::string_view word) {
    return std::ranges::any_of(merged.tensors, [&](const Tensor& tensor) { return contains(tensor.name, word); });
  };
  // A head of another name, such as XLNet's, is among the modules that were asked to be saved.
  const auto is_saved = [&](const Tensor& tensor) { return is_in_saved_module(adapter_config, tensor.name); };
  if (!has("classifi") && !has("score.") && std::ranges::none_of(merged.tensors, is_saved)) return "head";
  const std::string type = config["model_type"].str_or("");
  const bool pools = type == "bert" || type == "albert" || type.starts_with("deberta");
  return pools && !has("pooler.") ? "pooler" : "";
}

Value configuration_after_merge(const Value& config, const Checkpoint& base, const Checkpoint& merged,
                                const Value& adapter_config, bool is_untied) {
  Value result = config.shallow_copy();
  if (is_untied) set_everywhere(result, "tie_word_embeddings", false);
  if (const Tensor* embedding = input_embedding_of(base)) {
    const std::int64_t size = merged.at(embedding->name).shape[0];
    if (size != embedding->shape[0]) set_everywhere(result, "vocab_size", size);
  }
  bool has_new_head = false;
  for (const Tensor& tensor : merged.tensors) {
    const bool is_classifier = is_weight_of_any(tensor.name, kClassifiers) && tensor.shape.size() == 2;
    if (!is_classifier && !is_weight_of(tensor.name, "qa_outputs")) continue;
    const Tensor* before = base.find(tensor.name);
    if (!before) has_new_head = true;
    if (is_classifier && (!before || before->shape != tensor.shape)) set_labels(result, tensor.shape[0]);
  }
  static const Pattern kFamily(R"((.+?)(For[A-Z]\w*|LMHeadModel|Model)$)");
  const std::string old_class = class_of(config);
  const auto family = kFamily.match(old_class);
  for (const auto& [task, ending] : kTaskClasses) {
    if (has_new_head && family && adapter_config["task_type"] == Value(task))
      result.set("architectures", Value::list({text("{}{}", (*family)[1], ending)}));
  }
  return result;
}

}  // namespace tensorkeep
