#include <cerrno>

#include "io/paths.h"
#include "saves/examine.h"
#include "saves/parts.h"
#include "tasks/locate.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/inspect.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

struct Judgement {
  Examination found;
  bool is_unfinished = false;

  std::string_view status() const {
    if (!found.damage.empty()) return is_unfinished ? "unfinished" : "damaged";
    if (!found.empty.empty()) return "empty weights";
    if (!found.not_finite.empty()) return "not finite";
    return found.unreadable.empty() ? "ok" : "not checked";
  }

  Value to_value(const std::string& path) const {
    const Value problems = Value::list();
    for (const auto* lines : {&found.damage, &found.empty, &found.not_finite, &found.unreadable}) {
      for (const std::string& line : *lines) problems.push_back(split(line, '\n')[0]);
    }
    return Value::map({{"path", path},
                       {"ok", problems.items().empty()},
                       {"status", status()},
                       {"files", found.files},
                       {"tensors", found.tensors},
                       {"bytes", found.bytes},
                       {"problems", problems},
                       {"warnings", Value::list_of(found.warnings)},
                       {"unchecked", Value::list_of(found.unchecked)},
                       {"unjudged_files", Value::list_of(found.unjudged_files)}});
  }
};

/// A part inside a file is read with all of that file.
Save only_part(Save save, const std::string& name) {
  if (name.empty() || save.parts.empty()) return save;
  const Part part = *choose_part(save, name, Purpose::kLook, {}).part;
  save.parts = {part};
  std::erase_if(save.files, [&](const SaveFile& file) { return file.part != part.name; });
  return save;
}

Judgement judge_entry(Entry& entry, const std::string& part, const Context& context) {
  if (entry.usable() || entry.state == State::kAbandoned) entry.state = State::kUnchecked;
  check(*context.fs, entry);
  Judgement judgement{.is_unfinished = entry.unfinished};
  if (entry.unfinished) {
    judgement.found.damage.push_back(entry.problem);
    return judgement;
  }
  try {
    judgement.found = examine(only_part(survey(*context.fs, entry), part), context);
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    judgement.found.damage.emplace_back(error.what());
  } catch (const DamagedError& error) {
    judgement.found.damage.emplace_back(error.what());
  }
  return judgement;
}

}  // namespace

Value verify_part(const std::string& path, const std::string& part, const Context& context) {
  const Value checkpoints = Value::list();
  const Value problems = Value::list();
  Location location;
  try {
    location = locate(path, context);
  } catch (const DamagedError& error) {
    checkpoints.push_back(Judgement{.found = {.damage = {error.what()}}}.to_value(path));
  }
  const bool is_whole_run = location.kind == Location::Kind::kRun;
  if (location.kind == Location::Kind::kSweep || (location.save && location.save->parts.empty()))
    save_at(location, context);
  if (location.save && (!is_whole_run || part.empty() || location.save->find_part(part))) {
    const Judgement judgement{examine(only_part(*location.save, part), context)};
    // Where nothing at all could be checked, there is no report to give.
    if (!is_whole_run && judgement.status() == "not checked") throw Error(judgement.found.unreadable[0]);
    checkpoints.push_back(judgement.to_value(path));
  }
  Listing listing = is_whole_run ? std::move(location.listing) : Listing();
  for (const std::string& note : listing.notes) {
    // A note on one of our own runs says that its journal is damaged.
    if (listing.training.is_ours) {
      problems.push_back(note);
    } else {
      context.note(note);
    }
  }
  for (Entry& entry : listing.entries) {
    if (entry.state == State::kRemoved || entry.state == State::kLeftover) continue;
    checkpoints.push_back(judge_entry(entry, part, context).to_value(entry.path));
    checkpoints.items().back().add("step", entry.step);
  }
  for (const std::string& name : part.empty() ? listing.other_models : std::vector<std::string>()) {
    Entry other{.name = name, .path = join_path(listing.folder, name)};
    checkpoints.push_back(judge_entry(other, part, context).to_value(other.path));
  }
  if (checkpoints.items().empty()) fail<NotFoundError>("{}: no checkpoints", path);
  for (const Value& one : checkpoints.items()) {
    for (const Value& problem : one["problems"].items()) problems.push_back(problem);
  }
  return Value::map({{"ok", problems.items().empty()},
                     {"path", path},
                     {"run", is_whole_run},
                     {"problems", problems},
                     {"checkpoints", checkpoints}});
}

Value verify(const std::string& path, const Context& context) { return verify_part(path, "", context); }

}  // namespace tensorkeep
