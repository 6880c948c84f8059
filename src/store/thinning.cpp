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
      if (parse_attempt(name)) action(join_path(run, name));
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
  // All cease to be steps at once, so that nobody adopts one while another's gigabytes go. Of a link, only the link
  // goes.
  Undeleted failures = for_each_step(run, names, [&](const std::string& folder) {
    if (!fs.is_link(folder)) fs.remove(join_path(folder, kManifestName));
  });
  Names without_manifest = names;
  std::erase_if(without_manifest, [&](const std::string& name) { return failures.contains(name); });
  failures.merge(for_each_step(run, without_manifest, [&](const std::string& folder) { fs.remove(folder); }));
  return failures;
}

Undeleted delete_states(FileSystem& fs, const std::string& run, const Names& names) {
  return for_each_step(run, names, [&](const std::string& folder) {
    if (fs.is_link(folder)) return;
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

Names shed_without_marker(FileSystem& fs, const Ledger& ledger, Names names) {
  std::erase_if(names, [&](const std::string& name) {
    if (!ledger.is_present(name) || !ledger.was_shed(name)) return true;
    const Names files = fs.list(join_path(ledger.folder(), name));
    return files.empty() || std::ranges::binary_search(files, kStateRemovedMarker);
  });
  return names;
}

Undeleted finish_shedding(FileSystem& fs, Ledger& ledger, Names names) {
  ledger.unshed(shed_without_marker(fs, ledger, names));
  std::erase_if(names, [&](const std::string& name) { return !ledger.is_present(name) || !ledger.was_shed(name); });
  return delete_states(fs, ledger.folder(), names);
}

}  // namespace tensorkeep
