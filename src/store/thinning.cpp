#include "store/thinning.h"

#include <cerrno>

#include "formats/manifest.h"
#include "io/partial_outputs.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Names = std::vector<std::string>;
using Recorder = std::function<Names(const Ledger::Chooser&)>;
using Deleter = Undeleted (*)(FileSystem&, const std::string&, const Names&);

Undeleted for_each_step(const std::string& run, const Names& names,
                        const std::function<void(const std::string& folder)>& action) {
  Undeleted failures;
  for (const std::string& name : names) {
    try {
      action(join_path(run, name));
    } catch (const Error& error) {
      failures[name] = error.what();
    }
  }
  return failures;
}

Undeleted record_then_delete(FileSystem& fs, const std::string& run, const Ledger::Chooser& choose,
                             const Recorder& record, Deleter delete_files) {
  Names deleted_early;
  Names chosen;
  const auto choose_all = [&] {
    chosen = choose();
    std::erase_if(chosen, [&](const std::string& name) { return std::ranges::count(deleted_early, name) > 0; });
    Names all = deleted_early;
    all.insert(all.end(), chosen.begin(), chosen.end());
    return all;
  };
  while (true) {
    try {
      return delete_files(fs, run, record(choose_all));
    } catch (const IoError& error) {
      if (!is_out_of_space(error) || chosen.empty()) throw;
    }
    deleted_early.push_back(chosen.front());
    delete_files(fs, run, {chosen.front()});
  }
}

}  // namespace

bool is_out_of_space(const IoError& error) { return error.code() == ENOSPC || error.code() == EDQUOT; }

Undeleted delete_steps(FileSystem& fs, const std::string& run, const Names& names) {
  return for_each_step(run, names, [&](const std::string& folder) {
    // What is left after a crash must not pass for a step. Of a link, only the link goes.
    const bool is_link = !is_url(folder) && fs.stat(folder).value_or(FileInfo()).is_link;
    if (!is_link) fs.remove(join_path(folder, kManifestName));
    fs.remove(folder);
  });
}

Undeleted delete_states(FileSystem& fs, const std::string& run, const Names& names) {
  return for_each_step(run, names, [&](const std::string& folder) {
    const Names present = fs.list(folder);
    if (present.empty()) return;
    const Names state = read_step_summary(fs, folder).state_files();
    Names doomed;
    std::ranges::copy_if(present, std::back_inserter(doomed), [&](const std::string& name) {
      const bool is_unfinished_marker = is_temporary_name(name) && contains(name, kStateRemovedMarker);
      return is_unfinished_marker || std::ranges::binary_search(state, name);
    });
    if (!doomed.empty()) fs.write(join_path(folder, kStateRemovedMarker), "", true);
    for (const std::string& name : doomed) fs.remove(join_path(folder, name));
    fs.flush_removals(folder);
  });
}

Undeleted remove_steps(FileSystem& fs, Ledger& ledger, const std::string& token, const Ledger::Chooser& choose) {
  const auto record = [&](const Ledger::Chooser& all) { return ledger.remove(token, all); };
  return record_then_delete(fs, ledger.folder(), choose, record, delete_steps);
}

Undeleted shed_steps(FileSystem& fs, Ledger& ledger, const std::string& token, const Ledger::Chooser& choose) {
  const auto record = [&](const Ledger::Chooser& all) { return ledger.shed(token, all); };
  return record_then_delete(fs, ledger.folder(), choose, record, delete_states);
}

Undeleted clear_litter(FileSystem& fs, const std::string& run, const Findings& findings) {
  for (const std::string& name : findings.unfinished) fs.clear_partial_outputs(join_path(run, name));
  return delete_steps(fs, run, findings.remains);
}

std::vector<std::string> state_files_of(FileSystem& fs, const Entry& entry) {
  try {
    return read_step_summary(fs, entry.path).state_files();
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what cannot be read is left as it is.
  }
  return {};
}

}  // namespace tensorkeep
