#include "trainers/logs/row.h"

#include "conventions/metrics.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

bool names_its_split(std::string_view name) {
  static const Pattern kSplit(R"((?i)(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test)(?![a-z]))");
  return kSplit.search(name).has_value();
}

}  // namespace

Column column_of(std::string_view name) {
  static const Pattern kColumn(R"((?ix) [\W_]* (?:(?:trainer|train|training)[\W_])?
      (?: (global[\W_]?steps? | (?:time/)?total_timesteps)   # trainer/global_step
        | (steps? | iter(?:ation)?s? | (?:num_)?updates)     # Iteration
        | (epochs?)                                          # train/epoch
        | checkpoint | ckpt | file(?:name)? | path )         # checkpoint_path
      (?:[\W_]+(?:no|nr|num|number|idx|index|id|name|path))? [\W_]*$)");
  if (name == "_step") return Column::kCallCount;
  const auto found = kColumn.match(name);
  if (!found) return Column::kScore;
  if (!(*found)[1].empty()) return Column::kGlobalStep;
  if (!(*found)[2].empty()) return Column::kStep;
  if (!(*found)[3].empty()) return Column::kEpoch;
  return Column::kCheckpoint;
}

Field LogSink::field(std::string_view name) {
  if (const Field* known = fields_.find(name)) return *known;
  if (fields_.size() == limits::kMetricNames)
    fail("it has more than the limit of {} names of metrics", limits::kMetricNames);
  if (name.size() > limits::kNameBytes)
    fail("a metric's name is longer than the limit of {} bytes", limits::kNameBytes);
  Field field{.column = column_of(name)};
  if (field.column == Column::kScore) {
    const bool needs_split = is_of_validation && !names_its_split(name);
    field.metric = id_of(text("{}{}", needs_split ? "val_" : "", name));
    field.has_direction = mode_from_name(name).has_value();
  }
  return fields_.add(name, field);
}

MetricId LogSink::id_of(const std::string& name) {
  const auto [found, is_new] = ids_.try_emplace(name, static_cast<MetricId>(names_.size()));
  if (is_new) names_.push_back(name);
  return found->second;
}

}  // namespace tensorkeep
