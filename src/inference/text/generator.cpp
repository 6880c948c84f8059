#include "tensorkeep/inference/text/generator.h"

#include <numeric>

#include "inference/networks/picture.h"
#include "inference/networks/steps.h"
#include "inference/text/classification.h"
#include "inference/text/forced_scores.h"
#include "io/output.h"
#include "tensorkeep/containers/protobuf.h"

namespace tensorkeep {
namespace {

std::vector<int> ids_in(const Value& given) {
  if (given.is_null()) return {};
  const std::vector<std::int64_t> ids = given.is_sequence() ? given.integers() : std::vector{given.integer()};
  return {ids.begin(), ids.end()};
}

/// Padded ids, with the inputs that Optimum's encoders take beside them.
std::vector<Tensor> padded(const std::vector<std::vector<int>>& rows, const Value& config) {
  auto ones = rows;
  for (auto& row : ones) std::ranges::fill(row, 1);
  auto zeros = rows;
  for (auto& row : zeros) std::ranges::fill(row, 0);
  const std::vector<int> padding = ids_in(config["pad_token_id"]);
  return {id_tensor("input_ids", rows, padding.empty() ? 0 : padding[0]), id_tensor("attention_mask", ones),
          id_tensor("token_type_ids", zeros)};
}

/// A tf.train.Example, as tensor2tensor's exported models take it.
std::string example_of(const std::vector<int>& ids) {
  constexpr int kFeatures = 1, kEntries = 1, kKey = 1, kFeature = 2, kIntegers = 3, kValues = 1;
  Message list;
  for (const int id : ids) list.add_integer(kValues, id);
  const Message entry =
      Message().add_string(kKey, "inputs").add_message(kFeature, Message().add_message(kIntegers, list));
  return Message().add_message(kFeatures, Message().add_message(kEntries, entry)).to_string();
}

/// Those of a generation configuration that would make Transformers search otherwise than greedily.
std::vector<std::string> settings_of_other_search(const Value& config) {
  std::vector<std::string> names;
  for (const char* name :
       {"do_sample", "no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids", "suppress_tokens"}) {
    if (config[name].truthy()) names.emplace_back(name);
  }
  for (const char* name : {"num_beams", "repetition_penalty", "length_penalty"}) {
    if (config[name].is_number() && config[name].number() != 1) names.emplace_back(name);
  }
  return names;
}

}  // namespace

void TextModelOptions::read(Settings& settings) {
  network.read(settings);
  settings.read("vocab", vocab);
  settings.read("start_id", start_id);
  settings.read("end_id", end_id);
  settings.read("batch_size", batch_size, 1);
}

void GenerateOptions::read(Settings& settings) {
  settings.read("beam_size", beam_size, 1);
  settings.read("alpha", alpha);
  settings.read("extra_length", extra_length);
  settings.read("n_best", n_best, 1);
  settings.read("return_beams", return_beams);
  settings.read("force_decode_length", force_decode_length);
}

Generator::Generator(const std::string& model, TextModelOptions options, const Runtime& runtime, Context context)
    : options_(std::move(options)),
      context_(std::move(context)),
      networks_(open_networks(model, options_.network, runtime, context_)),
      tokenizer_(open_tokenizer(networks_, options_.vocab, runtime, *context_.fs)) {
  const Value& config = networks_.config;
  const auto* vocabulary = dynamic_cast<const Vocabulary*>(tokenizer_.get());
  const auto named = [&](Names names, int usual) {
    return std::vector{vocabulary ? vocabulary->find(names).value_or(usual) : usual};
  };
  start_ = options_.start_id ? std::vector{*options_.start_id}
           : is_optimum()    ? ids_in(config[networks_.encoder ? "decoder_start_token_id" : "bos_token_id"])
                             : named({"<sos/eos>", "<s>", "<sos>", "<BOS>"}, 0);
  ends_ = options_.end_id ? std::vector{*options_.end_id}
          : is_optimum()  ? ids_in(config["eos_token_id"])
                          : named({"<sos/eos>", "</s>", "<eos>", "<EOS>"}, 1);
  // T5's positions are relative, and have no end.
  for (const char* name : {"n_positions", "max_position_embeddings"}) {
    if (config[name].is_number() && config["relative_attention_num_buckets"].is_null())
      longest_ = config[name].integer();
  }
  // Without positions of its own, a padded prompt would be taken for a later one.
  if (is_optimum() && !networks_.encoder &&
      !(networks_.whole ? networks_.whole : networks_.decoder)->find({"position_ids", "token_type"}) &&
      (networks_.decoder || config["id2label"].entries().size() < 2))
    options_.batch_size = 1;
}

std::vector<int> Generator::encode(const std::string& sentence) const {
  std::vector<int> ids = tokenizer_->encode(sentence, true);
  const bool is_source = networks_.encoder || (!is_optimum() && networks_.whole);
  if (is_source && !ends_.empty() && (ids.empty() || ids.back() != ends_[0])) ids.push_back(ends_[0]);
  // A decoder needs room for a token more.
  const std::size_t most =
      networks_.encoder || (networks_.whole && !networks_.whole->find({"past_key"})) ? longest_ : longest_ - 1;
  if (ids.size() > most)
    fail("the text that starts {} has {} tokens, and the limit is {}", quote(sentence.substr(0, 30)), ids.size(), most);
  return ids;
}

std::vector<int> Generator::prompt_for(const std::vector<int>& source) const {
  std::vector<int> prompt = is_optimum() && !networks_.encoder && !source.empty() ? std::vector<int>() : start_;
  if (!networks_.encoder) prompt.insert(prompt.end(), source.begin(), source.end());
  if (networks_.encoder) std::ranges::copy(ids_in(networks_.config["forced_bos_token_id"]), std::back_inserter(prompt));
  if (prompt.empty()) fail("{}: it has no token to start from\n  hint: give --start-id", networks_.path);
  return prompt;
}

std::vector<int> Generator::opening_of(const std::string& target) const {
  if (!is_optimum() || !networks_.encoder || !networks_.config["forced_bos_token_id"].is_null()) return {};
  std::vector<int> framed = tokenizer_->encode(target, true);
  framed.erase(std::ranges::search(framed, tokenizer_->encode(target, false)).begin(), framed.end());
  const std::string file = networks_.find_file(*context_.fs, {"tokenizer_config.json"});
  const Value settings = file.empty() ? Value() : read_description(*context_.fs, file);
  if (framed.empty() || (settings["src_lang"].is_null() && settings["tgt_lang"].is_null())) return framed;
  // There the opening is the source's language.
  std::vector<int> language = tokenizer_->encode(settings["tgt_lang"].str_or(""), false);
  if (language.size() != 1)
    fail("{}: it does not say which language it gives\n  hint: set forced_bos_token_id in its generation_config.json",
         networks_.path);
  return language;
}

std::vector<Tensor> Generator::encode_batch(const Rows& sources) const {
  if (!networks_.encoder) return {};
  if (!is_optimum()) return networks_.encoder->run_on(id_tensor("", sources));
  const std::vector<Tensor> inputs = padded(sources, networks_.config);
  std::vector<Tensor> encoded{networks_.encoder->main_output(networks_.encoder->run(inputs), {"last_hidden"}),
                              inputs[1]};
  encoded[0].name = "encoder_hidden_states";
  encoded[1].name = "encoder_attention_mask";
  return encoded;
}

Step Generator::step_for(const Rows& sources) const {
  Rows prompts;
  for (const auto& source : sources) prompts.push_back(prompt_for(source));
  if (is_optimum()) return optimum_step(networks_, encode_batch(sources), prompts);
  if (!networks_.decoder)
    fail("{}: it has no decoder that can be asked token by token\n  hint: export one, with the signature \"decoder\"",
         networks_.path);
  std::vector<std::vector<Tensor>> encoded;
  for (const auto& source : sources) encoded.push_back(encode_batch({source}));
  return graph_step(networks_.decoder, encoded, prompts);
}

void Generator::for_each_batch(const Rows& rows,
                               const std::function<void(const std::vector<std::size_t>&, const Rows&)>& action) const {
  std::vector<std::size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return rows[i].size(); });
  for_each_block(order.size(), options_.batch_size, [&](std::size_t first, std::size_t count) {
    context_.progress(0, 0);
    const auto indices = std::span(order).subspan(first, count);
    Rows batch;
    for (const std::size_t i : indices) batch.push_back(rows[i]);
    action({indices.begin(), indices.end()}, batch);
  });
}

Hypotheses Generator::search_inside(const std::vector<int>& source, const GenerateOptions& options) const {
  const GenerateOptions usual;
  if (options.beam_size != usual.beam_size || options.alpha != usual.alpha ||
      options.extra_length != usual.extra_length || options.force_decode_length)
    fail("{}: its search is inside the graph, with the settings that it was exported with", networks_.path);
  Network& network = *networks_.whole;
  const Port& port = network.main_port();
  const std::vector<Tensor> outputs = port.dtype == DType::kString
                                          ? network.run({make_string_tensor(port.name, {1}, {example_of(source)})})
                                          : network.run_on(id_tensor("", {source}));
  const auto holds_ids = [](const Tensor& output) { return is_integer(output.dtype) && output.shape.size() >= 2; };
  auto found = std::ranges::find_if(
      outputs, [&](const Tensor& output) { return holds_ids(output) && mentions(output.name, {"output"}); });
  if (found == outputs.end()) found = std::ranges::find_if(outputs, holds_ids);
  if (found == outputs.end())
    fail<MismatchError>(
        "{}: it gives no tokens\n  hint: a model that gives scores needs the signatures \"encoder\" and \"decoder\"",
        networks_.path);
  Tensor ids = *found;
  while (ids.shape.size() > 2 && ids.shape.back() == 1) ids.shape.pop_back();
  const Matrix beams = matrix_of(ids);
  const Tensor* scores = find_output(outputs, {"score"});
  Hypotheses all;
  for (std::size_t i = 0; i < (options.return_beams ? beams.rows : std::min(beams.rows, options.n_best)); ++i) {
    const auto end = std::ranges::find(beams[i], static_cast<float>(ends_[0]));
    all.push_back({.tokens = {beams[i].begin(), end},
                   .score = scores && i < scores->count() ? matrix_of(*scores).values[i] : std::nan(""),
                   .cut_off = end == beams[i].end()});
  }
  return all;
}

std::vector<Hypotheses> Generator::generate(const std::vector<std::string>& inputs, const GenerateOptions& options) {
  if (const auto unused = settings_of_other_search(networks_.config);
      !unused.empty() && !std::exchange(has_generated_, true))
    context_.note(text("the search is set by options, and not by the model's {}", some_of(unused, 8)));
  Rows sources;
  for (const std::string& input : inputs) sources.push_back(encode(input));
  if (options.n_best > options.beam_size) fail("--n-best {} needs a --beam-size of at least that", options.n_best);
  const BeamOptions search{options.beam_size, options.return_beams ? options.beam_size : options.n_best,
                           options.force_decode_length ? std::vector<int>() : ends_, [&](std::size_t length) {
                             return std::pow((5.0 + static_cast<double>(length)) / 6, options.alpha);
                           }};
  std::vector<Hypotheses> results(inputs.size());
  for_each_batch(sources, [&](const std::vector<std::size_t>& indices, const Rows& batch) {
    std::vector<std::size_t> limits;
    std::vector<Hypotheses> found;
    for (const auto& source : batch) {
      if (!is_optimum() && networks_.whole) found.push_back(search_inside(source, options));
      limits.push_back(std::min((networks_.encoder ? source.size() : 0) + options.extra_length,
                                longest_ - prompt_for(source).size()));
    }
    if (found.empty()) found = beam_search(step_for(batch), limits, search);
    for (std::size_t i = 0; i < indices.size(); ++i) results[indices[i]] = std::move(found[i]);
  });
  for (std::size_t i = 0; i < results.size(); ++i) {
    for (Hypothesis& hypothesis : results[i]) hypothesis.text = tokenizer_->decode(hypothesis.tokens);
    if (results[i].empty()) results[i].push_back({.cut_off = true});
  }
  return results;
}

Value Generator::score(const std::vector<std::string>& texts, const std::vector<std::string>& sources) {
  if (!sources.empty() && sources.size() != texts.size())
    fail("there are {} for {}", count_of(sources.size(), "source"), count_of(texts.size(), "text"));
  const auto sample = std::ranges::find_if(texts, [](const std::string& one) { return !trim(one).empty(); });
  const std::vector<int> opening = opening_of(sample == texts.end() ? "" : *sample);
  Rows given;
  Rows targets;
  for (std::size_t i = 0; i < texts.size(); ++i) {
    // To Hugging Face's tokenizers, a space at the start may be part of a word. tensor2tensor takes it off.
    const auto cleaned = [&](const std::string& raw) { return is_optimum() ? raw : std::string(trim(raw)); };
    const std::string source = sources.empty() ? "" : cleaned(sources[i]);
    std::vector<int>& target = targets.emplace_back(tokenizer_->encode(cleaned(texts[i]), false));
    given.push_back(encode(source));
    if (networks_.encoder || !is_optimum()) {
      target.push_back(ends_.at(0));
      target.insert(target.begin(), opening.begin(), opening.end());
    } else if (given.back().empty() && target.size() > 1) {
      // As in Transformers, the first token is given, unless the tokenizer puts one before it.
      given.back().push_back(target.front());
      target.erase(target.begin());
    }
    if (target.empty() || target.size() + (networks_.encoder ? 0 : given.back().size()) > longest_)
      fail("text {} is empty, or longer than the limit of {} tokens", i + 1, longest_);
  }
  std::vector<Value> results(texts.size());
  const auto record = [&](std::size_t i, double total) {
    const std::size_t count = targets[i].size();
    results[i] = Value::map({{"text", texts[i]},
                             {"log_probability", total},
                             {"tokens", count},
                             {"perplexity", std::exp(-total / static_cast<double>(count))}});
  };
  if (!is_optimum() && networks_.whole) {
    const ForcedScorer scorer(*networks_.whole, start_.at(0));
    for (std::size_t i = 0; i < texts.size(); ++i) {
      context_.progress(0, 0);
      if (!scorer.takes_source() && !sources.empty() && !sources[i].empty())
        fail("{}: it takes no source", networks_.path);
      record(i, scorer.log_probability(given[i], targets[i]));
    }
    return Value::list(std::move(results));
  }
  for_each_batch(given, [&](const std::vector<std::size_t>& indices, const Rows& batch) {
    std::vector<Prefix> sequences;
    sequences.reserve(indices.size());
    for (const std::size_t i : indices) sequences.push_back({.input = sequences.size(), .tokens = targets[i]});
    const std::vector<double> totals = score_sequences(step_for(batch), sequences);
    for (std::size_t at = 0; at < indices.size(); ++at) record(indices[at], totals[at]);
  });
  return Value::list(std::move(results));
}

Value Generator::classify(const std::vector<std::string>& texts) {
  if (!networks_.whole || networks_.whole->find({"past_key"})) fail("{}: it is not a classifier", networks_.path);
  Network& network = *networks_.whole;
  Rows rows;
  for (const std::string& one : texts) rows.push_back(encode(one));
  std::vector<Value> results(texts.size());
  const auto record = [&](std::span<const std::size_t> indices, const std::vector<Tensor>& outputs) {
    const Tensor& output = network.main_output(outputs, {"logits", "prob", "score"});
    Matrix scores = matrix_of(output);
    if (scores.rows != indices.size())
      fail<MismatchError>("{}: it gives {} for {}, so it is not a classifier", network.path(), to_string(output.shape),
                          count_of(indices.size(), "text"));
    for (std::size_t row = 0; row < scores.rows; ++row)
      results[indices[row]] = classification(texts[indices[row]], scores[row], output.name, networks_.config);
  };
  for_each_batch(rows, [&](const std::vector<std::size_t>& indices, const Rows& batch) {
    if (is_optimum()) return record(indices, network.run(padded(batch, networks_.config)));
    for (std::size_t i = 0; i < batch.size(); ++i)
      record(std::span(indices).subspan(i, 1), network.run_on(id_tensor("", {batch[i]})));
  });
  return Value::list(std::move(results));
}

void Generator::save_attention(const std::string& input, const std::vector<int>& output, const std::string& stem,
                               bool force) {
  const std::vector<int> source = encode(input);
  std::vector<int> history = prompt_for(source);
  history.insert(history.end(), output.begin(), output.end());
  std::vector<Tensor> outputs = encode_batch({source});
  if (is_optimum()) {
    outputs.insert(outputs.end(),
                   {id_tensor("input_ids", {history}), id_tensor("attention_mask", {std::vector(history.size(), 1)})});
    outputs = networks_.decoder && !networks_.decoder->find({"past_key"}) ? networks_.decoder->run(outputs)
                                                                          : std::vector<Tensor>();
  } else if (networks_.decoder) {
    std::ranges::move(run_decoder(*networks_.decoder, outputs, id_tensor("", {history})), std::back_inserter(outputs));
  } else if (networks_.whole->main_port().dtype != DType::kString) {
    outputs = networks_.whole->run_on(id_tensor("", {source}));
  }
  std::erase_if(outputs, std::not_fn(is_attention));
  if (outputs.empty()) fail("{}: it has no output that is named as attention, or as an alignment", networks_.path);
  save({.tensors = outputs}, stem + ".npz", {.force = force}, context_);
  OutputPlan pictures;
  for (std::size_t i = 0; i < outputs.size(); ++i)
    pictures.add(outputs.size() > 1 ? text("{}-{}.png", stem, i + 1) : stem + ".png",
                 Layout(attention_picture(outputs[i])));
  write_output(pictures, {force}, context_);
}

}  // namespace tensorkeep
