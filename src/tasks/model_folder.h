#pragma once

#include <optional>
#include <string>
#include <vector>

#include "facts/save.h"
#include "io/output.h"

// The side files of an output that is a folder: all that a loader needs besides the weights.

namespace tensorkeep {

/// A part of a save, and what is to be written for it.
struct PartOutput {
  Part part;
  Checkpoint checkpoint;
  /// Whether the user asked for this part alone.
  bool was_named = false;
};

/// Whether it has a configuration, so that only a folder can stand for it.
bool is_model_folder(const Save& save);

/// For a file such as "model.safetensors" that has a "config.json" beside it, a save with the side files that lie
/// there. Any other save is returned as it is.
Save with_side_files(Save save, FileSystem& fs);

/// For a checkpoint that has a configuration but no tokenizer: the one in its run's folder, where scripts often save it
/// once, with any preprocessor. Nothing otherwise.
std::optional<Save> tokenizer_of_run(const Save& save, FileSystem& fs);

/// Forgets what lies in `output`, where that is a subfolder of the save: an earlier result is no input.
void exclude_output(Save& save, const std::string& output, FileSystem& fs);

struct SideFile {
  std::string source;
  std::string name;  ///< Within the output.
  SaveFile facts;
  /// Set if it has changed with the weights. There need then be no source.
  std::optional<std::string> content;
};

/// Whether it goes along with a model. Hidden files do not: they may hold secrets, and no loader reads them.
bool can_be_copied(const SaveFile& file);

/// The names of the side files that both have, with other bytes.
std::vector<std::string> differing_side_files(const Save& first, const Save& second, FileSystem& fs);

bool has_tokenizer(const Save& save);
/// Forgets the others, as the files of two tokenizers must not be mixed.
void keep_first_tokenizer(std::vector<Save>& saves);

/// What goes with `outputs`. `sources` are the saves that they come from, newest first: each file is the newest's that
/// has it. With `flat`, the one part is written at the top of the folder, and so are the files that lie with it.
std::vector<SideFile> side_files_of(const std::vector<Save>& sources, const std::vector<PartOutput>& outputs,
                                    bool flat);

/// Plans the copies, and returns their names. Those that `folder` already holds are left alone, so that replacing the
/// weights by others of the same model is one atomic step. A configuration's dtype follows the weights beside it.
std::vector<std::string> plan_side_files(const std::vector<SideFile>& files, const std::vector<PartOutput>& outputs,
                                         bool flat, const std::string& folder, OutputPlan& plan, FileSystem& fs);

/// Throws Error if `folder` has a file that is not among `files`, and that a loader would apply to the new model: an
/// adapter's configuration, or a part of the tokenizer that the `copied` files replace.
void require_no_stale_side_files(const std::vector<SideFile>& files, const std::vector<std::string>& copied,
                                 const std::string& folder, FileSystem& fs);

}  // namespace tensorkeep
