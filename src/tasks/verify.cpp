#include "runs/list.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/facts/listing.h"
#include "tensorkeep/tasks/inspect.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

struct Findings {
  std::vector<std::string> problems;
  std::vector<std::string> warnings;
  std::vector<std::string> unchecked;
  std::size_t tensors = 0;
  std::uint64_t bytes = 0;
  const char* status = "ok";
};

std::string first_line(std::string_view message) { return std::string(split(message, '\n')[0]); }

void examine(const Checkpoint& checkpoint, const Observer& observer, Findings& found) {
  const auto scans = scan(checkpoint, {.keep_going = true}, observer);
  found.tensors = scans.size();
  found.warnings = checkpoint.warnings;
  std::vector<std::string> not_finite;
  std::size_t opaque = 0;
  for (std::size_t i = 0; i < scans.size(); ++i) {
    const Tensor& tensor = checkpoint.tensors[i];
    const Statistics& seen = scans[i].statistics;
    found.bytes += tensor.source->size();
    opaque += kind_of(tensor.dtype) == DTypeKind::kQuantised && !name_of(tensor.dtype).starts_with("float8");
    const std::uint64_t infinities = seen.positive_infinity + seen.negative_infinity;
    if (!scans[i].damage.empty()) {
      found.problems.push_back(first_line(scans[i].damage));
    } else if (seen.nan + infinities > 0) {
      // Masks hold minus infinity on purpose, and a best score so far starts out infinite.
      const bool alarming = tensor.role != Role::kOther && seen.nan + seen.positive_infinity > 0;
      (alarming ? not_finite : found.warnings)
          .push_back(text("tensor {} holds {} NaN and {} infinite values", quote(tensor.name), seen.nan, infinities));
    }
  }
  if (!not_finite.empty()) found.status = "not finite";
  if (!found.problems.empty()) found.status = "damaged";
  found.problems.insert(found.problems.end(), not_finite.begin(), not_finite.end());
  if (scans.empty()) found.warnings.emplace_back("it holds no tensors");
  if (!std::ranges::all_of(checkpoint.tensors, &Tensor::checksummed)) {
    found.unchecked.push_back(
        text("checked structure only: no checksums are stored ({}), so a changed value would go unnoticed",
             checkpoint.description));
  }
  if (opaque > 0)
    found.unchecked.push_back(text("the values of {} were not checked for NaN", count_of(opaque, "quantised tensor")));
}

Value verify_one(const std::string& path, const Context& context, const Entry* entry = nullptr) {
  Findings found;
  try {
    if (entry && !entry->problem.empty()) throw DamagedError(entry->problem);
    const Checkpoint checkpoint =
        entry ? open_all_parts(*entry, context.without_notes()) : open(path, context.without_notes());
    examine(checkpoint, context, found);
    // A SavedModel's graph is a part of it too.
    if (checkpoint.origin) with_context(checkpoint.path, [&] { checkpoint.origin->describe(); });
  } catch (const DamagedError& error) {
    found.problems.push_back(first_line(error.what()));
    found.status = "damaged";
  }
  return Value::map({{"path", path},
                     {"ok", found.problems.empty()},
                     {"status", found.status},
                     {"tensors", found.tensors},
                     {"bytes", found.bytes},
                     {"problems", Value::list_of(found.problems)},
                     {"warnings", Value::list_of(found.warnings)},
                     {"unchecked", Value::list_of(found.unchecked)}});
}

}  // namespace

Value verify(const std::string& path, const Context& context) {
  const Value checkpoints = Value::list();
  const Value problems = Value::list();
  const bool is_both = has_model_and_run(path, context);
  const bool whole_run = is_both || is_run(path, context);
  if (!whole_run || is_both) checkpoints.push_back(verify_one(path, context));
  Listing listing = whole_run ? list_run(*context.fs, path, {}, Detail::kCheckpoints) : Listing();
  for (const std::string& note : listing.notes)
    listing.trainer == "tensorkeep" ? problems.push_back(note) : context.note(note);
  for (Entry& entry : listing.entries) {
    if (entry.state == State::kRemoved || entry.state == State::kLeftover) continue;
    entry.state = State::kUnchecked;
    check(*context.fs, entry);
    checkpoints.push_back(verify_one(entry.path, context, &entry));
    checkpoints.items().back().add("step", entry.step);
  }
  if (checkpoints.items().empty()) fail<NotFoundError>("{}: no checkpoints", path);
  for (const Value& one : checkpoints.items()) {
    for (const Value& problem : one["problems"].items()) problems.push_back(problem);
  }
  return Value::map({{"ok", problems.items().empty()},
                     {"path", path},
                     {"run", whole_run},
                     {"problems", problems},
                     {"checkpoints", checkpoints}});
}

}  // namespace tensorkeep
