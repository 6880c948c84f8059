#include "conventions/metrics.h"

#include <algorithm>
#include <cctype>

#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A pattern for any of these words, standing alone or with a number, in a name that is in_words().
Pattern any_metric_word(std::string_view words) { return Pattern(text("(?x)(^|_)({})\\d*(_|$)", words)); }

bool is_capital(std::string_view name, std::size_t at) {
  return at < name.size() && std::isupper(static_cast<unsigned char>(name[at]));
}

bool is_small(std::string_view name, std::size_t at) {
  return at < name.size() && std::islower(static_cast<unsigned char>(name[at]));
}

/// At the "L" of "valLoss", and the "A" of "CTCAccuracy".
bool capital_starts_word(std::string_view name, std::size_t at) {
  if (at == 0 || !is_capital(name, at)) return false;
  return is_small(name, at - 1) || (is_capital(name, at - 1) && is_small(name, at + 1));
}

}  // namespace

std::string in_words(std::string_view metric) {
  std::string words;
  for (std::size_t i = 0; i < metric.size(); ++i) {
    const auto letter = static_cast<unsigned char>(metric[i]);
    const bool in_word = std::isalnum(letter) || letter >= 0x80;
    const bool starts_word = !in_word || capital_starts_word(metric, i);
    if (starts_word && !words.empty() && words.back() != '_') words += '_';
    if (in_word) words += metric[i];
  }
  if (words.ends_with('_')) words.pop_back();
  words = lower(words);
  for (const std::string_view glued : {"valacc", "valloss", "testacc", "testloss", "trainacc"}) {
    const std::size_t at = words.find(glued);
    if (at != std::string::npos) words.insert(at + glued.size() - (glued.ends_with("acc") ? 3 : 4), "_");
  }
  return words;
}

std::optional<Mode> mode_from_name(std::string_view metric) {
  static const Pattern kLow = any_metric_word(R"(
      \w*loss(es)? | nll | cost | \w*crossentropy | cross_entropy     # val_loss
    | [wclts]er | eer | der | err | errors?                           # eval/WER
    | per (?! _(sec|step|epoch|device|gpu|class|token|sample|batch))  # dev_per, but not samples_per_second
    | ppl | perplexity | bpc | bpb                                    # valid.ppl
    | r?mse | mae | mape | fid | distance                             # val_rmse
  )");
  static const Pattern kHigh = any_metric_word(R"(
      acc | \w*accuracy | f1 | auc | auroc | precision | recall | exact_match  # CTCAccuracy
    | (sacre)?bleu | rouge\w* | meteor                                         # rougeL
    | m?iou | io_u | m_ap | map | ap | dice | psnr | ssim                      # mIoU, bbox/AP
    | rewards? | r2 | mrr | ndcg                                               # eval/mean_reward
  )");
  // "top1" is an accuracy, unless it is "top1_error".
  static const Pattern kTop(R"((^|_)top_?\d(_|$))");
  // "neg_loss" and "loss_improvement" mean something else.
  static const Pattern kTwisted = any_metric_word("neg | negative | inv | inverse | improvement | gain | scale");
  const std::string words = in_words(metric);
  const bool low = kLow.search(words).has_value();
  const bool high = kHigh.search(words) || (!low && kTop.search(words));
  if (low == high || kTwisted.search(words)) return std::nullopt;
  return low ? Mode::kMin : Mode::kMax;
}

bool is_held_out(std::string_view metric) {
  static const Pattern kHeldOut =
      any_metric_word("val | valid | validation | dev | cv | eval | evaluate | evaluation | test");
  return kHeldOut.search(in_words(metric)).has_value();
}

bool is_validation(std::string_view metric) {
  static const Pattern kTest = any_metric_word("test");
  return is_held_out(metric) && !kTest.search(in_words(metric));
}

bool is_only_a_split(std::string_view metric) {
  static const Pattern kSplit("(?i)(train|training|val|valid|validation|dev|eval|test)$");
  return kSplit.match(metric).has_value();
}

bool measures_quality(std::string_view metric) {
  static const Pattern kIncidental = any_metric_word(R"(
      epochs? | steps? | iters? | iterations? | updates | count | num_\w+  # global_step, total_count
    | counter | batch(es)? | seen | consumed | eta                        # save_counter, tokens_seen
    | lr | learning_rate | grad_norm | hp_metric                          # lr/pg0
    | (run|wall|unix)?time(s|stamp)? | elapsed | sec | per_second         # eval_samples_per_second
    | flos | memory                                                       # total_flos
  )");
  std::string words = in_words(metric);
  // Lightning adds this to a metric that is also logged by step: "val_score_epoch".
  if (words.ends_with("_epoch") && is_held_out(words) && std::ranges::count(words, '_') > 1)
    words.resize(words.rfind('_'));
  // "loss_per_step" is a loss all the same.
  return !kIncidental.search(words) || mode_from_name(metric);
}

bool is_training_loss(std::string_view metric) { return in_words(metric).ends_with("loss") && !is_held_out(metric); }

bool is_whole_loss(std::string_view metric) {
  static const Pattern kWhole(R"((?x) ( (train|training|val|valid|validation|dev|eval|total|lm|batch) _ )*  # val_loss
      loss ( _ (step|epoch|train|val|validation) )? $                                                       # loss_epoch
  )");
  return kWhole.match(in_words(metric)) || kWhole.match(in_words(metric.substr(metric.rfind('/') + 1)));
}

bool names_own_score(std::string_view name) {
  // "best_acc" may be an earlier save's.
  return !contains(lower(name), "best") && mode_from_name(name);
}

bool names_group_of_scores(std::string_view key) {
  static const Pattern kGroup(R"((?x) (?: (?:train|val|valid|validation|dev|eval|test) _? )?  # val_metrics
      (?: metrics|scores|results|stats|history|logs? )? $)");
  return !key.empty() && kGroup.match(key);
}

std::string essence_of_metric(std::string_view metric) {
  static const Pattern kValidation("(validation|valid|dev|eval)_");
  return replace_all(kValidation.replace_start(in_words(metric), "val_"), "_", "");
}

}  // namespace tensorkeep
