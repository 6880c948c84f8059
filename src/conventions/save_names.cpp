#include "conventions/save_names.h"

#include <array>
#include <set>

#include "conventions/metrics.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

bool is_partial_name(std::string_view name) {
  static const Pattern kPartial(R"((?i)(?<![a-z])(tmp|temp|partial|part|incomplete)(?![a-z]))");
  return kPartial.search(name).has_value();
}

bool may_name_save_folder(std::string_view name) {
  static const Pattern kFolder(R"((?i)\d+$|.*(checkpoint|ckpt|model|step|epoch|iter|save|snapshot))");
  return kFolder.match(name).has_value();
}

bool may_name_save_file(std::string_view name) {
  static const Pattern kFile(R"((?i).*(checkpoint|ckpt|model|weights|snapshot)[\w=-]*\d$)");
  return kFile.match(name).has_value();
}

std::string unfinished_marker_of(std::string_view name) {
  return without_suffix(without_suffix(name, ".ckpt"), "-EMA") + "-unfinished";
}

bool is_average(std::string_view name) {
  static const Pattern kAverage(R"((?ix) (?<![a-z]) (avg|ave|average[ds]?|mean|soup|swa) (?![a-z])  # avg_5.pt
      (?! [_-]teacher                # mean_teacher_3.pt is a method,
        | [_-][a-z_]+-?\d+\.\d)      # and epoch1_mean_iou_0.71.pt has a score
  )");
  return kAverage.search(name) && !contains(name, "=");
}

bool is_alias(std::string_view name) {
  static const Pattern kAlias(
      R"((?i)(?<![a-z])(best|last|latest|final)(?![a-z])|^(checkpoint|ckpt)\.(pth?|pth\.tar|ckpt)$)");
  return kAlias.search(name).has_value();
}

bool is_best_alias(std::string_view name) {
  static const Pattern kBest(R"((?i)(?<![a-z])best(?![a-z]))");
  return kBest.search(name).has_value();
}

bool names_folder_of_saves(std::string_view name) {
  static const Pattern kName(R"((checkpoints?|ckpts?|weights|saves?|(saved_)?models|snapshots)$)");
  return kName.match(name).has_value();
}

bool names_logger_folder(std::string_view name) {
  static const Pattern kName(R"((lightning_logs|version_\d+)$)");
  return kName.match(name).has_value();
}

std::span<const std::string_view> tracker_names() {
  static constexpr std::array<std::string_view, 3> kTrackers = {
      "latest",                             // DeepSpeed: "global_step200"
      "latest_checkpointed_iteration.txt",  // Megatron, verl: "200"
      "last_checkpoint",                    // mmengine: a whole path; detectron2: "model_0004999.pth"
  };
  return kTrackers;
}

std::optional<std::int64_t> plain_save_number(std::string_view name) {
  static const Pattern kNumber(
      R"((?ix) (?<![a-z]) (?: checkpoint|ckpt|step|epoch|iter|snapshot ) [=_.-]? (\d+) (?! [\d-]*of- )
                                      | (?<!\d) (\d+) epoch (?![a-z]))");
  const auto found = kNumber.search(name);
  if (!found) return std::nullopt;
  return parse_int((*found)[1].empty() ? (*found)[2] : (*found)[1]);
}

std::set<std::string> model_words_of(std::string_view series) {
  static const Pattern kOther(R"((?x) (?:
        optim(i[sz]er)?s? | sched(uler)?s? | lr | scaler | grad | state | dict  # lr_scheduler_state_#.pt
      | steps? | epochs? | iters? | iteration | checkpoint | ckpt | model       # model_step#.pt
      | pth? | tar | bin | pkl | safetensors | index | json                     # net_#.safetensors.index.json
      ) $)");
  std::set<std::string> words;
  const std::string joined = in_words(series);
  for (const std::string_view word : split(joined, '_')) {
    if (!word.empty() && !kOther.match(word)) words.emplace(word);
  }
  return words;
}

bool has_counter_word(std::string_view series) {
  static const Pattern kWord(R"((?ix)
        (step|epoch|iter|iteration|update|batch|checkpoint|ckpt|snapshot|save|model|weight) s? [=_.-]* \#  # model_#.pt
      | \# epoch                                 # #epoch.pth
      | (?<![a-z]) (e|ep|it) [=_.-]? \#          # net-e#.pt
  )");
  return kWord.search(series).has_value();
}

bool has_progress_word(std::string_view series) {
  static const Pattern kWord(R"((?i)step|epoch|iter|update|checkpoint|snapshot|ckpt[=_.-]*#)");
  return kWord.search(series).has_value();
}

bool may_count(std::string_view series) {
  static const Pattern kApart(R"((?i)(^|[=_.-]|loss|acc)#(?![a-z]))");
  static const Pattern kModelName(R"((?i)(?<![a-z])(v|patch)#[_.-]#)");
  return has_counter_word(series) || (kApart.search(series) && !kModelName.search(series));
}

bool is_published_name(std::string_view name) {
  static const Pattern kPublished(R"((?ix) \D*? (?:
        res(?:net|next|nest) [_-]? (?:18|34|50|101|152)          # resnet-50.pth
      | densenet [_-]? (?:121|161|169|201) | vgg [_-]? (?:11|13|16|19)
      | (?:vit|deit) [_-]? [a-z]+ [_-]? (?:14|16|32)             # vit_b_16.pth
      | efficientnet [_-]? b\d | (?:yolo|net|inception) [_-]? v\d+
      | [_-] \d+ (?:\.\d)? [bm] (?![a-z])                        # llama-7b.pt
      ) \D* (?:\.h5)? $
    | .* - (?=\d*[a-f]) [\da-f]{8} \.pth $                       # resnet50-19c8e357.pth
  )");
  return kPublished.match(name).has_value();
}

bool has_unclear_dates(const std::vector<NumberedName>& series) {
  static const Pattern kYearLast(R"((?<!\d)(?<!\d[-_.])([0-3]\d)[-_.]([0-3]\d)[-_.](20\d\d)(?!\d))");
  static const Pattern kCounter(R"((?i)(epoch|step|iter)[a-z]*[=_.-]?#)");
  if (kCounter.search(series.front().series)) return false;
  std::array<std::set<std::string_view>, 3> fields;
  for (const NumberedName& name : series) {
    const auto date = kYearLast.search(name.name);
    if (!date) return false;
    for (std::size_t i = 0; i < fields.size(); ++i) fields[i].insert((*date)[i + 1]);
  }
  const auto varies = [](const std::set<std::string_view>& values) { return values.size() > 1; };
  return std::ranges::count_if(fields, varies) > 1;
}

std::string_view rate_after_counter(std::string_view series) {
  static const Pattern kRate(R"((?i)#.*?(?<![a-z])(lr[=_.-]?\d+(?:\.\d+)?(?:e-\d+)?))");
  const auto rate = kRate.search(series);
  return rate ? (*rate)[1] : std::string_view();
}

}  // namespace tensorkeep
