#include <array>

#include "runs/list.h"
#include "tasks/locate.h"
#include "tasks/open_save.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/parts.h"
#include "tensorkeep/runs/choose.h"
#include "tensorkeep/tasks/inspect.h"

// `info` on a path: what it was taken for, and why.

namespace tensorkeep {
namespace {

Value with_reason(Value facts, const Reason& reason) {
  facts.add("evidence", name_of(reason.evidence));
  facts.add("why", reason.text);
  return facts;
}

Value describe_parts(const Save& save) {
  Value parts = Value::list();
  for (const Part& part : save.parts) {
    const auto is_its_file = [&](const SaveFile& file) {
      return file.kind == FileKind::kModel && file.part == part.name;
    };
    const Value facts = Value::map({{"name", part.name},
                                    {"file", part.file},
                                    {"files", std::ranges::count_if(save.files, is_its_file)},
                                    {"main", part.is_main},
                                    {"moving_average", part.is_moving_average}});
    const std::string& problem = part.lack.empty() ? part.refusal : part.lack;
    if (!problem.empty()) facts.add("problem", first_line_of(problem));
    parts.push_back(with_reason(facts, part.reason));
  }
  return parts;
}

Value describe_save(const Save& save) {
  const Value files = Value::list();
  for (const SaveFile& file : save.files) {
    const Value facts = Value::map({{"name", file.is_closed_folder ? file.name + "/" : file.name},
                                    {"kind", name_of(file.kind)},
                                    {"part", file.part.empty() ? Value() : Value(file.part)},
                                    {"bytes", file.size}});
    files.push_back(with_reason(facts, file.reason));
  }
  return Value::map({{"path", save.path}, {"parts", describe_parts(save)}, {"files", files}});
}

Value describe_run(const Listing& listing) {
  const Value leftovers = Value::list();
  std::optional<Counts> counts;
  std::size_t saves = 0;
  for (const Entry& entry : listing.entries) {
    if (entry.state == State::kLeftover) leftovers.push_back(entry.name);
    if (!entry.usable()) continue;
    counts = entry.counts;
    ++saves;
  }
  const Training& training = listing.training;
  const Value numbers = Value::map(
      {{"count", name_of(counts.value_or(Counts::kUnknown))}, {"count_time", training.numbers_count_time.has_value()}});
  const Reason no_evidence{.text = "nothing shows that they count time, so pruning needs --pattern"};
  return with_reason(Value::map({{"folder", listing.folder},
                                 {"trainer", listing.trainer},
                                 {"saves", saves},
                                 {"numbers", with_reason(numbers, training.numbers_count_time.value_or(no_evidence))},
                                 {"leftovers", leftovers},
                                 {"metrics", Value::list_of(quality_metrics(listing))},
                                 {"doubt", training.doubt.empty() ? Value() : Value(training.doubt)}}),
                     training.trainer);
}

/// Scores are not what is asked for here, so a run whose scores cannot be read is described without them.
Listing with_scores_if_readable(const Location& location, FileSystem& fs) {
  if (location.listing.training.is_ours) return location.listing;
  try {
    return list_run(fs, location.path, {}, Detail::kScores);
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    return location.listing;
  }
}

/// Null where there is no one model to describe: the save's parts and files then say why.
const Part* part_to_describe(const Save& save, const Edits& edits, const Context& context) {
  if (!edits.part.empty() || !save.is_folder) return choose_part(save, edits.part, Purpose::kLook, context).part;
  try {
    const Part* part = choose_part(save, "", Purpose::kLook, {}).part;
    return part->refusal.empty() ? part : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

Checkpoint open_parts_to_compare(Save save, const Edits& edits, const Context& context) {
  for (Part& part : save.parts)
    part.headers = std::make_shared<Checkpoint>(restructure(open_part(*context.fs, save, part), edits, context));
  return open_all_parts(*context.fs, save);
}

}  // namespace

Value describe(const std::string& path, const Edits& edits, const Context& context) {
  Location location = locate(path, context);
  if (location.kind == Location::Kind::kSweep)
    return Value::map({{"path", path}, {"kind", "sweep"}, {"runs", Value::list_of(location.runs)}});
  const bool is_of_run = location.kind == Location::Kind::kRun;
  const Value run = is_of_run ? describe_run(with_scores_if_readable(location, *context.fs)) : Value();
  const Save save = save_at(std::move(location), context);
  Value facts = Value::map({{"path", save.path}});
  if (const Part* part = part_to_describe(save, edits, context);
      part && (part->refusal.empty() || !edits.part.empty())) {
    const Checkpoint checkpoint = open_save(save, edits, Purpose::kLook, context.without_notes());
    for (const std::string& warning : checkpoint.warnings) context.note(text("{}: {}", checkpoint.path, warning));
    facts = info(checkpoint, context);
    facts.add("inner_parts", Value::list_of(parts_in(checkpoint)));
  }
  facts.add("kind", is_of_run ? "run" : save.is_folder ? "save" : "file");
  facts.add("save", describe_save(save));
  if (is_of_run) facts.add("run", run);
  return facts;
}

std::pair<Checkpoint, Checkpoint> open_to_compare(const std::string& first, const std::string& second,
                                                  const Edits& edits, const Context& context) {
  const std::array saves = {save_at(locate(first, context), context), save_at(locate(second, context), context)};
  // Leaving out a part would let two saves pass for the same.
  if (edits.part.empty() && saves[0].parts.size() > 1 && saves[1].parts.size() > 1)
    return {open_parts_to_compare(saves[0], edits, context), open_parts_to_compare(saves[1], edits, context)};
  std::array<Edits, 2> own_edits = {edits, edits};
  // An export of a part is compared with that part.
  const auto is_one_flat_model = [&](const Save& save) {
    if (save.parts.size() != 1) return false;
    const std::vector<std::string> inner = parts_in(open_part(*context.fs, save, save.parts[0]));
    return inner.empty() || (inner.size() == 1 && inner[0] != edits.part);
  };
  if (!edits.part.empty() && is_one_flat_model(saves[1])) {
    own_edits[1].part.clear();
  } else if (!edits.part.empty() && is_one_flat_model(saves[0])) {
    own_edits[0].part.clear();
  }
  return {open_save(saves[0], own_edits[0], Purpose::kLook, context),
          open_save(saves[1], own_edits[1], Purpose::kLook, context)};
}

}  // namespace tensorkeep
