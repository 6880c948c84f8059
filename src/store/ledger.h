#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/journal.h"
#include "tensorkeep/facts/ranking.h"

namespace tensorkeep {

inline constexpr std::string_view kJournalFolder = "tensorkeep-journal";

bool is_own_run(FileSystem& fs, const std::string& folder);

/// What a run's journal says: its writers, commits, scores, pins and removals. Every change is one record, composed
/// from all records before it, so a commit, a pin and a removal can never cross. Use from one thread at a time.
class Ledger {
 public:
  /// Reads the journal of one of our runs; or, given `journal_folder`, the notes kept in another trainer's.
  Ledger(FileSystem& fs, std::string folder, std::string_view journal_folder = kJournalFolder);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  void refresh() { journal_.refresh(); }
  /// All entries ever committed; or, which takes no longer as a run goes on, those that matter to retention.
  Listing listing(bool with_removed = true) const;
  /// The entry that a commit of this step would replace, if it is still there.
  std::optional<Entry> find_step(std::int64_t step) const;
  /// Sets what scores and pins say about the entry that they call `key`.
  void annotate(Entry& entry, const std::string& key) const;
  bool mentions(std::string_view key_prefix) const;

  /// Makes `token` the writer. Any earlier one can neither commit nor remove from then on.
  void take_over(const std::string& token, const Criterion& criterion);
  /// Throws ReplacedError unless `token` is the writer.
  void require_writer(const std::string& token) const;
  void commit(const std::string& token, const Entry& entry);
  void score(const std::string& key, const Metrics& metrics);
  /// Returns false if the entry has been removed. `holder` tells one reader's lease from another's.
  bool pin(const std::string& key, const std::string& holder, double until);
  /// An empty holder stands for all.
  void unpin(const std::string& key, const std::string& holder);
  /// Un-commits what `choose` picks, and returns it. The caller deletes the files. A `token` must be the writer's.
  std::vector<std::string> remove(const std::string& token, const std::function<std::vector<std::string>()>& choose);

  /// The folder for a save, which records whose attempt it is.
  static std::string attempt_name(std::int64_t step, const std::string& token, std::uint64_t attempt);
  /// Whether a folder is an attempt that was removed, or that can never be committed now that `token` writes.
  bool is_debris(const std::string& name, const std::string& token) const;
  void tidy() { journal_.tidy(); }

 private:
  struct Notes {
    Metrics metrics;
    bool scored = false;
    bool removed = false;
    std::map<std::string, double> pins;
  };

  void apply(const Journal::Record& record);
  void apply_commit(const Journal::Record& record);
  void apply_removal(const std::string& name);
  void append(Journal::Record record);

  std::string folder_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, std::size_t> index_;
  /// The entries that are not abandoned, by step; and those that are not removed.
  std::vector<std::size_t> line_;
  std::set<std::size_t> present_;
  std::map<std::string, Notes, std::less<>> notes_;
  std::vector<std::string> writers_;
  Criterion criterion_;
  std::size_t damaged_records_ = 0;
  Journal journal_;
};

}  // namespace tensorkeep
