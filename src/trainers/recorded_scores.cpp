#include "conventions/metrics.h"
#include "core/numbers.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/facts/ranking.h"
#include "trainers/layouts.h"
#include "trainers/logs/log.h"
#include "trainers/state_file.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

/// A number, a NumPy scalar or a tensor of one element.
std::optional<double> number_in(const Checkpoint& checkpoint, const Value& value) {
  if (value.plain().is_number()) return value.plain().number();
  const Tensor* tensor = value.is(Kind::kTensor) ? checkpoint.find(value.str()) : nullptr;
  if (!tensor || tensor->count() != 1 || !can_widen(tensor->dtype)) return std::nullopt;
  double number = 0;
  widen(tensor->dtype, bytes_of(read_all(*tensor->source)).data(), 1, &number);
  return number;
}

std::vector<Value::Entry> entries_if_map(const Value& value) {
  return value.has_node() ? value.entries() : std::vector<Value::Entry>();
}

void add_lightning(const Checkpoint& checkpoint, Entry& entry, Listing& listing) {
  static const Pattern kMode(R"('mode': '(min|max)')");
  std::vector<std::string> monitors;
  for (const auto& [key, state] : entries_if_map(checkpoint.tree["callbacks"])) {
    const std::string monitor = state["monitor"].str_or("");
    if (monitor.empty() || !state["best_k_models"].has_node()) continue;
    monitors.push_back(monitor);
    const std::string spelled = key.str_or("");
    const auto mode = kMode.search(spelled);
    listing.mode = mode ? std::optional(parse_mode((*mode)[1])) : std::nullopt;
    // Only this one's own name is trusted: a name may have been used again since.
    for (const auto& [path, score] : state["best_k_models"].entries()) {
      const auto number = number_in(checkpoint, score);
      if (number && file_name_of(path.str_or("")) == entry.name) entry.metrics[monitor] = *number;
    }
  }
  // The number in "model-03-0.25.ckpt" now has its name.
  if (monitors.size() == 1 && entry.metrics.contains(monitors[0])) entry.metrics.erase(std::string(kUnnamedMetric));
  if (!monitors.empty()) listing.metric = monitors.size() == 1 ? monitors[0] : "";
}

void add_fairseq(const Checkpoint& checkpoint, Entry& entry, Listing& listing) {
  const Value& settings =
      checkpoint.tree["cfg"]["checkpoint"].is_null() ? checkpoint.tree["args"] : checkpoint.tree["cfg"]["checkpoint"];
  // Whatever chooses the best is stored as "val_loss".
  const auto score = number_in(checkpoint, checkpoint.tree["extra_state"]["val_loss"]);
  if (!score) return;
  listing.metric = "val_" + settings["best_checkpoint_metric"].str_or("loss");
  if (const Value& maximise = settings["maximize_best_checkpoint_metric"]; maximise.is(Kind::kBool))
    listing.mode = maximise.truthy() ? Mode::kMax : Mode::kMin;
  entry.metrics[listing.metric] = *score;
}

/// icefall records only the best loss so far, and the epoch that had it.
void add_icefall(const Checkpoint& checkpoint, Entry& entry) {
  const auto loss = number_in(checkpoint, checkpoint.tree["best_valid_loss"]);
  if (loss && entry.epoch && checkpoint.tree["best_valid_epoch"] == Value(*entry.epoch))
    entry.metrics["valid_loss"] = *loss;
}

/// What hand-written training loops save beside the weights.
void add_plain(const Checkpoint& checkpoint, Entry& entry) {
  for (const Value& holder : {checkpoint.tree, checkpoint.tree["metrics"]}) {
    for (const auto& [key, value] : entries_if_map(holder)) {
      const std::string name = key.str_or("");
      if (contains(lower(name), "best") || contains(name, ".") || !mode_from_name(name)) continue;
      if (const auto score = number_in(checkpoint, value)) entry.metrics[name] = *score;
    }
  }
}

void add_espnet(FileSystem& fs, Listing& listing) {
  static const Pattern kBestLink(R"((\w+\.\w+)\.best\.pth$)");
  Entry resume{.path = join_path(listing.folder, "checkpoint.pth")};
  const auto checkpoint = open_entry(fs, resume);
  if (!checkpoint) return;
  for (const auto& [epoch, phases] : entries_if_map(checkpoint->tree["reporter"]["stats"])) {
    Entry* entry = epoch.is(Kind::kInt) ? listing.find(text("{}epoch.pth", epoch.integer())) : nullptr;
    for (const auto& [phase, stats] : entries_if_map(entry ? phases : Value())) {
      for (const auto& [name, value] : entries_if_map(stats)) {
        if (const auto score = number_in(*checkpoint, value); score && entry)
          entry->metrics[text("{}.{}", phase.str_or(""), name.str_or(""))] = *score;
      }
    }
  }
  std::vector<std::string> criteria;
  for (const std::string& name : fs.list(listing.folder)) {
    if (const auto link = kBestLink.match(name)) criteria.emplace_back((*link)[1]);
  }
  if (criteria.size() == 1) listing.metric = criteria[0];
}

void add_speechbrain(FileSystem& fs, Listing& listing) {
  for (Entry& entry : listing.entries) {
    const std::string meta = fs.read_if_present(join_path(entry.path, "CKPT.yaml")).value_or("");
    LogRecord record;
    for (const std::string_view line : split(meta, '\n')) read_pairs(line, record);
    record.metrics.erase("unixtime");
    entry.metrics = std::move(record.metrics);
  }
}

void add_from_files(FileSystem& fs, Listing& listing) {
  for (Entry& entry : listing.entries) {
    // Only pickles and msgpack have room for a score.
    const bool has_tree = listing.trainer != kKeras && !entry.name.ends_with(".npz") && !entry.name.ends_with(".onnx");
    const auto checkpoint = has_tree ? open_entry(fs, entry) : std::nullopt;
    if (!checkpoint) continue;
    if (listing.trainer == kLightning || !checkpoint->tree["pytorch-lightning_version"].is_null()) {
      add_lightning(*checkpoint, entry, listing);
    } else if (!checkpoint->tree["optimizer_history"].is_null()) {
      add_fairseq(*checkpoint, entry, listing);
    } else {
      add_icefall(*checkpoint, entry);
      add_plain(*checkpoint, entry);
    }
  }
}

}  // namespace

void add_recorded_scores(FileSystem& fs, Listing& listing) {
  if (listing.trainer == kHuggingFace) {
    add_hugging_face_scores(fs, listing);
  } else if (listing.trainer == kEspnet) {
    add_espnet(fs, listing);
  } else if (listing.trainer == kSpeechBrain) {
    add_speechbrain(fs, listing);
  } else {
    add_from_files(fs, listing);
  }
}

}  // namespace tensorkeep
