#include "inference/speech/athena_recipe.h"

#include "containers/json.h"
#include "conventions/metrics.h"
#include "io/paths.h"
#include "runs/list.h"
#include "tensorkeep/runs/choose.h"

namespace tensorkeep {

AthenaRecipe::AthenaRecipe(const Value& given, FileSystem& fs)
    : given_(given), path_(given["config"].str()), fs_(fs), config_(parse_json(fs.read(path_))) {}

void AthenaRecipe::set(std::string_view name, const Value& value) {
  if (!value.is_null() && value != Value("")) out_.set(name, value);
}

Value AthenaRecipe::located(const Value& path) const {
  const std::string named = path.str_or("");
  if (named.starts_with('~')) return with_home(named);
  if (named.empty() || named.starts_with('/') || is_url(named) || fs_.exists(named)) return path;
  std::string above = folder_of(path_);
  for (int level = 0; level < 8; ++level, above = join_path(above, "..")) {
    if (fs_.exists(join_path(above, named))) return join_path(above, named);
  }
  return path;
}

void AthenaRecipe::read_weights(Settings& inference) {
  std::size_t count = 1;
  inference.read("model_avg_num", count);
  const Value sort_by = inference.take("sort_by");
  const Value highest_first = inference.take("sort_reverse");
  const bool by_time = inference.take("sort_by_time").truthy();
  const Value run = is_given("weights") ? given_["weights"] : located(config_["ckpt"]);
  if (given_["own_weights"].truthy()) return;
  if (run.is_null() && count > 1) fail("model_avg_num needs a run: ckpt, or --weights");
  set("weights", run);
  if (run.is_null() || count == 0 || is_given("best") || is_given("last")) return;
  const Listing listing = list_run(fs_, run.str(), {}, Detail::kScores);
  // One checkpoint, as `watch --exec` gives it, is taken as it is.
  if (listing.entries.empty()) return;
  if (by_time && highest_first == Value(false))
    fail("sort_by_time with sort_reverse false takes the oldest, and cannot be honoured\n  hint: give --last N");
  if (!by_time && config_["use_dev_loss"] == Value(false))
    fail("use_dev_loss false ranks by the training set, and cannot be honoured\n  hint: give --best N or --last N");
  const std::vector<std::string> metrics = quality_metrics(listing);
  const auto has = [&](const char* name) { return std::ranges::count(metrics, name) > 0 ? Value(name) : Value(); };
  const auto usable = std::ranges::count_if(
      listing.entries, [&](const Entry& entry) { return entry.usable() && (by_time || !entry.metrics.empty()); });
  set(by_time ? "last" : "best", std::clamp<std::size_t>(usable, 1, count));
  if (by_time) return;
  set("metric", !sort_by.is_null() ? sort_by : has("CTCAccuracy").truthy() ? has("CTCAccuracy") : has("Accuracy"));
  if (!highest_first.is_null()) set("mode", highest_first.truthy() ? "max" : "min");
  // The first generation does not name its one score, and takes the highest.
  if (highest_first.is_null() && metrics.size() == 1 && !mode_from_name(metrics[0])) set("mode", "max");
}

Value AthenaRecipe::result() const {
  Value all = out_.shallow_copy();
  for (const auto& [name, value] : given_.entries()) {
    if (!value.is_null() && value != Value("")) all.set(name.str(), value);
  }
  all.erase("config");
  all.erase("own_weights");
  return all;
}

void require_usual(Settings& settings, const Value& usual) {
  const auto as_number = [](const Value& value) {
    return value.is_number() ? value.number() : value.truthy() ? 1.0 : 0.0;
  };
  for (const auto& [name, only] : usual.entries()) {
    const Value& given = settings.take(name.str());
    const bool is_numeric = only.is_number() || only.is(Value::Kind::kBool);
    if (!given.is_null() && (is_numeric ? as_number(given) != as_number(only) : given != only))
      fail("the setting {} cannot be honoured: it is {}, and can only be {}", quote(name.str()), to_json(given),
           to_json(only));
  }
}

}  // namespace tensorkeep
