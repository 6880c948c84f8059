#include "frontend/options.h"

#include "core/limits.h"
#include "formats/format.h"

namespace tensorkeep {
namespace {

std::optional<DType> dtype_from(const Settings& settings, const std::string& name) {
  std::optional<std::string> spelled;
  settings.read(name, spelled);
  return spelled ? std::optional(parse_dtype(*spelled)) : std::nullopt;
}

/// For TF.js, a dtype that is narrower than float32 can only mean quantising.
bool dtype_quantises(const Settings& settings) {
  const auto dtype = dtype_from(settings, "dtype");
  const Format* format = find_format(lower(settings.take("to").str_or("")));
  return dtype && size_of(*dtype) < 4 && format && format->can_quantise;
}

/// `ends` is "INPUTS->OUTPUTS", or a pair of those two.
GraphSpec graph_from(std::string_view name, Value ends) {
  if (!ends.is_sequence()) {
    const std::size_t arrow = ends.str().find("->");
    if (arrow == std::string::npos) fail("--graph takes 'NAME=INPUTS->OUTPUTS', but {} has no arrow", quote(name));
    ends = Value::list({ends.str().substr(0, arrow), ends.str().substr(arrow + 2)});
  }
  const Settings sides(Value::map({{"inputs", ends.item(0)}, {"outputs", ends.item(1)}}));
  return {std::string(trim(name)), sides.names("inputs"), sides.names("outputs")};
}

std::vector<double> weights_from(const Settings& settings) {
  std::vector<double> weights;
  for (const std::string& list : settings.all("weights")) {
    for (const std::string_view word : split(list, ',')) {
      const auto weight = parse_double(trim(word));
      if (!weight) fail("--weights takes numbers with commas between them, not {}", quote(word));
      weights.push_back(*weight);
    }
  }
  return weights;
}

bool truth_from(std::string_view name, const Value& value) {
  if (!value.is(Value::Kind::kString)) return value.truthy();
  const std::string word = lower(trim(value.str()));
  if (word != "true" && word != "false") fail("--set takes true or false for {}, not {}", quote(name), quote(word));
  return word == "true";
}

}  // namespace

std::vector<std::pair<std::string, Value>> pairs_from(const Settings& settings, const std::string& name,
                                                      std::string_view form) {
  std::vector<std::pair<std::string, Value>> pairs;
  if (const Value& given = settings.take(name); given.is(Value::Kind::kMap)) {
    for (const auto& [key, value] : given.entries()) pairs.emplace_back(key.str(), value);
    return pairs;
  }
  for (const std::string& pair : settings.all(name)) {
    std::string_view key = pair;
    do {
      if (!contains(key, "=")) fail("--{} takes {}, not {}", name, form, quote(pair));
      key = key.substr(0, key.rfind('='));
    } while (key.ends_with("(?") || key.ends_with("(?<"));
    pairs.emplace_back(key, pair.substr(key.size() + 1));
  }
  return pairs;
}

Criterion criterion_from(const Settings& settings) {
  Criterion criterion;
  settings.read("metric", criterion.metric);
  if (const Value& mode = settings.take("mode"); !mode.is_null()) criterion.mode = parse_mode(mode.str());
  for (const Mode mode : {Mode::kMin, Mode::kMax}) {
    if (!settings.take(std::string(name_of(mode))).truthy()) continue;
    if (criterion.mode.value_or(mode) != mode) fail("give either --min or --max");
    criterion.mode = mode;
  }
  return criterion;
}

RunOptions run_options_from(const Settings& settings) {
  RunOptions options;
  settings.read("state_file", options.state_file);
  settings.read("pattern", options.pattern);
  settings.read("log", options.log);
  settings.read("training", options.training, 1);
  settings.read("one_training", options.one_training);
  settings.read("epoch_offset", options.epoch_offset, INT32_MIN);
  return options;
}

Retention retention_from(const Settings& settings) {
  Retention rules{.criterion = criterion_from(settings)};
  settings.read("keep_last", rules.keep_last, 1);
  settings.read("keep_best", rules.keep_best);
  settings.read("keep_every", rules.keep_every, 1);
  settings.read("keep_every_hours", rules.keep_every_hours);
  settings.read("keep_resumable", rules.keep_resumable, 1);
  return rules;
}

Edits edits_from(const Settings& settings) {
  Edits edits{.selection = {.keep = settings.all("keep"), .drop = settings.all("drop")}};
  settings.read("model_only", edits.selection.model_only);
  settings.read("strip_wrappers", edits.selection.strip_wrappers);
  for (const auto& [pattern, replacement] : pairs_from(settings, "rename", "PATTERN=TEXT"))
    edits.selection.rename.emplace_back(pattern, replacement.str());
  if (!dtype_quantises(settings)) edits.dtype = dtype_from(settings, "dtype");
  settings.read("architecture", edits.architecture);
  settings.read("cut_at", edits.cut_at);
  settings.read("dequantize", edits.dequantise);
  settings.read("trim_ctc", edits.trim_ctc);
  settings.read("moving_averages", edits.moving_averages);
  settings.read("part", edits.part);
  for (const auto& [pattern, role] : pairs_from(settings, "role", "PATTERN=ROLE"))
    edits.roles.emplace_back(pattern, parse_role(role.str_or("")));
  return edits;
}

SaveOptions save_options_from(const Settings& settings) {
  SaveOptions options{.quantise = dtype_from(settings, "quantize")};
  if (!options.quantise && dtype_quantises(settings)) options.quantise = dtype_from(settings, "dtype");
  settings.read("to", options.format);
  settings.read("like", options.like);
  settings.read("shard", options.shard);
  settings.read("force", options.force);
  settings.read("in_place", options.in_place);
  for (const std::string& size : settings.all("shard_size")) options.shard_size = parse_size(size);
  return options;
}

AverageOptions choice_from(const Settings& settings) {
  AverageOptions choice{.criterion = criterion_from(settings), .run = run_options_from(settings)};
  settings.read("best", choice.best, 1);
  settings.read("last", choice.last, 1);
  settings.read("best_of_each", choice.best_of_each, 1);
  settings.read("part", choice.edits.part);
  choice.may_differ = settings.all("may_differ");
  if (!choice.best && !choice.best_of_each &&
      (!choice.criterion.metric.empty() || choice.criterion.mode || !choice.run.log.empty()))
    fail("--metric, --min, --max and --log go with --best N");
  return choice;
}

AverageOptions average_options_from(const Settings& settings) {
  AverageOptions options = choice_from(settings);
  settings.read("all_batches", options.running_mean);
  options.edits = edits_from(settings);
  settings.read("ema", options.ema);
  options.weights = weights_from(settings);
  for (const std::string& name : settings.all("decay")) options.decay = parse_decay(name);
  settings.read("rank", options.rank, 1);
  if (options.rank > limits::kLoraRank) fail("--rank is over the limit of {}", limits::kLoraRank);
  settings.read("lora_alpha", options.alpha);
  settings.read("elementwise", options.elementwise);
  return options;
}

MergeOptions merge_options_from(const Settings& settings) {
  const AverageOptions choice = choice_from(settings);
  MergeOptions options{.recipe = {.weights = weights_from(settings)},
                       .best = choice.best,
                       .last = choice.last,
                       .criterion = choice.criterion,
                       .run = choice.run,
                       .edits = edits_from(settings),
                       .may_differ = choice.may_differ};
  for (const std::string& name : settings.all("method")) options.recipe.method = parse_merge_method(name);
  settings.read("density", options.recipe.density);
  settings.read("seed", options.recipe.seed);
  settings.read("lora_alpha", options.alpha);
  return options;
}

ModelOptions model_options_from(const Settings& settings) {
  ModelOptions options{.outputs = settings.names("outputs")};
  settings.read("device", options.device);
  settings.read("threads", options.threads);
  settings.read("signature", options.signature);
  return options;
}

FreezeOptions freeze_options_from(const Settings& settings, const std::function<ModelLoader()>& load_model) {
  FreezeOptions options{.signatures = settings.names("signature"), .choice = choice_from(settings)};
  const GraphSpec only{"", settings.names("inputs"), settings.names("outputs")};
  if (!only.inputs.empty() || !only.outputs.empty()) options.graphs.push_back(only);
  for (const auto& [name, ends] : pairs_from(settings, "graph", "'NAME=INPUTS->OUTPUTS'"))
    options.graphs.push_back(graph_from(name, ends));
  for (const auto& [name, value] : pairs_from(settings, "set", "NAME=true or NAME=false"))
    options.switches.emplace(trim(name), truth_from(name, value));
  settings.read("weights", options.weights);
  settings.read("moving_averages", options.choice.edits.moving_averages);
  options.saved_model = is_saved_model_format(settings.take("to").str_or("graph"));
  settings.read("force", options.force);
  settings.read("check_inputs", options.check_inputs);
  settings.read("device", options.check_options.device);
  settings.read("threads", options.check_options.threads);
  if (settings.take("check").truthy() || !options.check_inputs.empty()) options.check_with = load_model();
  return options;
}

}  // namespace tensorkeep
