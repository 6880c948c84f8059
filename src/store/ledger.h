#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/journal.h"
#include "tensorkeep/facts/ranking.h"

namespace tensorkeep {

inline constexpr std::string_view kJournalFolder = "tensorkeep-journal";
/// The holder of the pins that keep steps after a loss of records.
inline constexpr std::string_view kRecoveryHolder = "recovered";

/// Whether a folder has our journal, or has lost it and is mostly our steps.
bool is_own_run(FileSystem& fs, const std::string& folder);

/// What a run's journal says: its writers, commits, scores, pins and removals. Every change is one record, composed
/// from all records before it, so a commit, a pin and a removal can never cross. Use from one thread at a time.
class Ledger {
 public:
  /// Gives the names of steps, by what the ledger says at that moment.
  using Chooser = std::function<std::vector<std::string>()>;

  /// Reads the journal of one of our runs; or, given `journal_folder`, the notes kept in another trainer's.
  Ledger(FileSystem& fs, std::string folder, std::string_view journal_folder = kJournalFolder);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  const std::string& folder() const { return folder_; }
  void refresh() { journal_.refresh(); }
  void tidy() { journal_.tidy(); }
  /// From now on, adopt() and hold() change this object alone: a reader sees what the next writer will record.
  void stop_recording() { is_recording_ = false; }

  /// All entries ever committed; or, which takes no longer as a run goes on, those that matter to retention.
  Listing listing(bool with_removed = true) const;
  /// The entry that a commit of this step would replace, if it is still there.
  std::optional<Entry> find_step(std::int64_t step) const;
  /// The names of the steps that have not been removed, newest first.
  std::vector<std::string> present(std::size_t most = SIZE_MAX) const;
  std::size_t count_present() const { return present_.size(); }
  bool is_present(const std::string& name) const;
  bool was_removed(const std::string& name) const;
  /// When it was last removed or shed, in Unix seconds.
  double time_of_thinning(const std::string& name) const;
  bool was_shed(const std::string& name) const;
  /// Those of the newest record of that kind, which a crash may have left with their state.
  const std::vector<std::string>& last_shed() const { return last_shed_; }
  /// Whether the journal has both, and `name` first.
  bool precedes(const std::string& name, const std::string& other) const;
  /// Sets what scores and pins say about the entry that they call `key`.
  void annotate(Entry& entry, const std::string& key) const;
  bool mentions(std::string_view key_prefix) const;

  /// What the last writer that said so takes for best.
  const Criterion& criterion() const { return criterion_; }
  int version() const { return journal_.version(); }
  std::uint64_t length() const { return journal_.length(); }
  /// Those that could not be read, and that no repair has dealt with.
  std::size_t damaged_records() const { return damaged_records_; }
  /// The steps that are present, and that one of those may have pinned or scored.
  std::vector<std::string> present_before_damage() const;
  std::uint64_t damage_reports() const { return damage_reports_; }
  /// Steps share files, so one that was there when damage was last reported is in doubt until it has been read.
  bool is_in_doubt(const std::string& name) const;
  bool was_found_damaged(const std::string& name) const;
  /// The steps that are pinned for kRecoveryHolder.
  std::vector<std::string> held() const;

  /// What the journal can tell of the writer of a folder that it does not list.
  enum class Writer : std::uint8_t {
    kUncertain,  ///< It is not in the journal, or records have been lost since it came.
    kCurrent,
    kReplaced,
  };
  Writer standing_of(const std::string& token) const;
  bool is_writer(const std::string& token) const { return !writers_.empty() && writers_.back() == token; }

  /// Makes `token` the writer. Any earlier one can neither commit nor remove from then on.
  void take_over(const std::string& token, const Criterion& criterion, const Metrics& rules);
  /// Throws ReplacedError unless `token` is the writer.
  void require_writer(const std::string& token) const;
  void commit(const std::string& token, const Entry& entry);
  /// Says that two steps have the same weights, so that whatever score the earlier gets is the later's too.
  void share_scores(const std::string& later, const std::string& earlier);
  void score(const std::string& key, const Metrics& metrics);
  /// Returns false if the entry has been removed. `holder` tells one reader's lease from another's.
  bool pin(const std::string& key, const std::string& holder, double until);
  /// An empty holder stands for all.
  void unpin(const std::string& key, const std::string& holder);
  /// Un-commits what `choose` picks, and returns it. The caller deletes the files. A `token` must be the writer's.
  std::vector<std::string> remove(const std::string& token, const Chooser& choose);
  /// The same for steps that are to lose only their training state.
  std::vector<std::string> shed(const std::string& token, const Chooser& choose);

  /// Takes that back, for steps that have their training state after all.
  void unshed(const std::vector<std::string>& names);

  /// Enters a step that was found whole, at its place in time. `criterion` counts if the journal has none.
  void adopt(const Entry& entry, const Criterion& criterion);
  /// Pins steps for kRecoveryHolder.
  void hold(const std::vector<std::string>& names);
  /// Ends those pins, and returns the steps that had one.
  std::vector<std::string> release_held();
  /// Says that the damaged records so far have been dealt with.
  void mark_repaired();
  /// Says that a step is damaged, and so puts all others in doubt, with the files that the writer reuses.
  void report_damage(const std::string& name);
  /// What came of reading steps in full.
  void record_verdict(const std::vector<std::string>& names, bool are_sound);

 private:
  struct Notes {
    Metrics metrics;
    bool scored = false;
    bool removed = false;
    /// When it was last removed or shed.
    double thinned_at = 0;
    bool damaged = false;
    /// How many reports of damage there had been when it was last read in full.
    std::uint64_t read_after_reports = 0;
    bool shed = false;
    std::map<std::string, double, std::less<>> pins;
    /// An earlier step with the same weights.
    std::string twin;
  };

  void apply(const Journal::Record& record);
  bool apply_to_steps(const Journal::Record& record);
  void apply_adoption(const Journal::Record& record);
  void add_entry(Entry entry);
  bool was_saved_after(const Entry& entry, const Entry& other) const;
  const Notes& notes_on(const std::string& key) const;
  void append(Journal::Record record);
  std::vector<std::string> append_choice(const char* kind, const std::string& token, const Chooser& choose);

  std::string folder_;
  std::deque<Entry> entries_;
  std::unordered_map<std::string, std::size_t> index_;
  /// The entries that are not abandoned, by step; and those that are not removed.
  std::vector<std::size_t> line_;
  std::set<std::size_t> present_;
  /// Steps of replaced writers, which are abandoned from the start and abandon no other.
  std::set<std::string> strays_;
  std::map<std::string, Notes, std::less<>> notes_;
  std::vector<std::string> last_shed_;
  std::vector<std::string> writers_;
  Criterion criterion_;
  Metrics rules_;
  std::size_t damaged_records_ = 0;
  /// How many writers there were when records were last lost, and which was the last step then.
  std::size_t writers_before_loss_ = 0;
  std::string last_step_before_damage_;
  std::uint64_t damage_reports_ = 0;
  std::string last_step_before_report_;
  bool is_recording_ = true;
  Journal journal_;
};

}  // namespace tensorkeep
