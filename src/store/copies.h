#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "store/step_file.h"

namespace tensorkeep {

/// What the journal says of the steps before a save, for all ranks.
struct EarlierSteps {
  /// The folders of the newest few, newest first.
  std::vector<std::string> newest;
  /// The newest that will still be there after this save. Empty if none will.
  std::string kept;
  /// How often a reader has reported damage in the run.
  std::uint64_t damage_reports = 0;
};

/// Knows which earlier steps hold a file of some content, so that it need not be written again.
///
/// One bad sector hits every step that links a file. So a step never shares a copy with the newest step that is kept
/// beside it, and a copy is compared with the tensors whenever there is a reason to doubt it.
class Copies {
 public:
  explicit Copies(FileSystem& fs, std::string run) : fs_(fs), run_(std::move(run)) {}

  struct Copy {
    std::string token;
    FileChecksums checksums;
    /// When this process wrote it, or compared it, and so learnt its checksums. 0 until then.
    double checked_at = 0;
    bool is_damaged = false;
  };

  /// Called before each save.
  void look_back(const EarlierSteps& earlier, const std::string& new_step);

  /// Puts a copy of `file`, whose hash is `content`, at `name` in the step. Null if it has to be written.
  std::shared_ptr<const Copy> reuse(const StepFile& file, const std::string& content, const std::string& step,
                                    const std::string& name, const Observer& observer);
  /// After it has been written. With no `content`, it will not be reused.
  std::shared_ptr<const Copy> add(const StepFile& file, const std::string& content, const std::string& step,
                                  const std::string& name);

  /// The steps in which a file was found damaged since look_back().
  const std::vector<std::string>& damaged_steps() const { return damaged_steps_; }

 private:
  /// A copy under one of its names.
  struct Holder {
    std::string step;
    std::string path;
    std::shared_ptr<Copy> copy;
    /// As it was when it was last known to be sound.
    FileInfo seen;
  };
  /// By content.
  using Holders = std::multimap<std::string, Holder>;

  Holders read_holders(const std::string& step);
  bool is_sound(Holder& holder, const StepFile& file, const Observer& observer);
  bool is_kept_elsewhere(const std::string& content, const Copy& copy) const;
  void remember(const std::string& content, const std::string& step, const std::string& name,
                const std::shared_ptr<Copy>& copy);

  FileSystem& fs_;
  std::string run_;
  EarlierSteps earlier_;
  std::vector<std::string> damaged_steps_;
  std::map<std::string, Holders> steps_;
};

}  // namespace tensorkeep
