#include "saves/examine.h"

#include <cerrno>
#include <map>
#include <set>

#include "containers/json.h"
#include "conventions/configurations.h"
#include "conventions/file_names.h"
#include "core/limits.h"
#include "core/numbers.h"
#include "formats/format.h"
#include "formats/torch/pieces.h"
#include "io/paths.h"
#include "saves/parts.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

std::size_t first_rank_without_optimizer(const Save& save, std::string_view folder) {
  std::set<std::size_t> ranks;
  for (const SaveFile& file : save.files) {
    if (folder_of(file.name) != folder || !holds_master_weights(base_name(file.name))) continue;
    if (const auto piece = as_piece(base_name(file.name))) ranks.insert(piece->index);
  }
  std::size_t rank = 0;
  while (ranks.contains(rank)) ++rank;
  return rank;
}

/// The headers of a file of state, or of a piece. Nothing if it is in no form that we read; throws if it is damaged.
std::optional<Checkpoint> headers_if_known(FileSystem& fs, const Save& save, const SaveFile& file) {
  if (!file.lack.empty()) damaged("{}: {}", folder_of(save.path_of(file.name)), file.lack);
  const std::string name = base_name(file.name);
  const bool may_hold_tensors =
      has_checkpoint_extension(name) || main_file_preference(name) || name.ends_with(".index");
  if (file.is_closed_folder || !file.read_through.empty() || !may_hold_tensors) return std::nullopt;
  try {
    std::optional<Checkpoint> headers = read_file_if_known(fs, save.path_of(file.name));
    if (headers && holds_master_weights(name) && contains(name, "pp_rank_0_")) {
      with_context(folder_of(headers->path), [&] {
        torch::require_all_ranks(*headers, first_rank_without_optimizer(save, folder_of(file.name)));
      });
    }
    return headers;
  } catch (const DamagedError&) {
    throw;
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  }
}

class Examiner {
 public:
  Examiner(const Save& save, const Context& context) : save_(save), context_(context), fs_(*context.fs) {}

  Examination examine() {
    if (save_.parts.empty()) found_.unreadable.push_back(text("{}: it holds no model that we know", save_.path));
    for (const Part& part : save_.parts) record_failure([&] { examine_part(part); });
    // An index comes before the files that are read through it.
    for (const bool through_another : {false, true}) {
      for (const SaveFile& file : save_.files) {
        if (file.read_through.empty() == through_another || done_.contains(save_.path_of(file.name))) continue;
        record_failure([&] { examine_file(file); });
      }
    }
    found_.files = std::max(done_.size(), save_.files.size());
    return std::move(found_);
  }

 private:
  template <class Action>
  void record_failure(const Action& action) {
    try {
      action();
    } catch (const DamagedError& error) {
      found_.damage.push_back(first_line_of(error.what()));
    } catch (const IoError& error) {
      if (error.code() != ENOENT) throw;
      found_.damage.push_back(first_line_of(error.what()));
    } catch (const Error& error) {
      found_.unreadable.emplace_back(error.what());
    }
  }

  void examine_part(const Part& part) {
    if (!part.refusal.empty() && part.lack.empty()) return examine_pieces(part);
    mark_done(part);
    const Checkpoint checkpoint = open_part(fs_, save_, part);
    read_tensors(checkpoint, true);
    // They hold more than the model.
    for (const std::string& piece : part.pieces) read_tensors(read_file(fs_, save_.path_of(piece)), false);
    // What was meant to be joined with it.
    for (const SaveFile& file : save_.files) {
      if (!part.caveat.empty() && file.part == part.name && file.name != part.file)
        done_.erase(save_.path_of(file.name));
    }
    if (!part.caveat.empty()) found_.warnings.push_back(part.caveat);
    if (checkpoint.tensors.empty()) found_.warnings.emplace_back("it holds no tensors");
    if (const auto empty = empty_weights(checkpoint); !empty.empty()) {
      found_.empty.push_back(text("{}: {} saved with the shape [0], and no values: {}", checkpoint.path,
                                  empty.size() == 1 ? "a weight was" : text("{} weights were", empty.size()),
                                  some_of(empty)));
    }
  }

  void mark_done(const Part& part) {
    for (const SaveFile& file : save_.files) {
      const bool is_piece = file.kind == FileKind::kModel && file.part == part.name;
      if (is_piece || file.read_through == part.file) done_.insert(save_.path_of(file.name));
    }
  }

  void examine_pieces(const Part& part) {
    mark_done(part);
    for (const SaveFile& file : save_.files) {
      if (file.kind != FileKind::kModel || file.part != part.name) continue;
      const auto piece = headers_if_known(fs_, save_, file);
      if (!piece) fail("{}: {}", save_.path, part.refusal);
      read_tensors(*piece, true);
    }
    found_.unchecked.emplace_back("the pieces of a sharded model were read one by one, but not put together");
  }

  void examine_file(const SaveFile& file) {
    const std::string path = save_.path_of(file.name);
    done_.insert(path);
    if (file.checksum) {
      open_side_file(fs_, path, file)->verify();
      found_.bytes += file.size;
      return;
    }
    if (file.kind != FileKind::kUnknown && (file.kind != FileKind::kSide || is_surely_checkpoint(file.name))) {
      if (const auto checkpoint = headers_if_known(fs_, save_, file)) {
        read_tensors(*checkpoint, false);
        // Its format knows which files in these it needs.
        for (const SaveFile& other : save_.files) {
          if (other.read_through == file.name && other.is_closed_folder) done_.insert(save_.path_of(other.name));
        }
        return;
      }
    }
    if (file.size == 0 && !file.is_closed_folder && (defines_model(base_name(file.name)) || marks_save(file.name)))
      damaged("{}: the file is empty", path);
    if (file.is_closed_folder) {
      found_.unjudged_files.push_back(file.name + "/");
    } else if (!is_whole_json(file)) {
      read_through(path);
      found_.unjudged_files.push_back(file.name);
    }
  }

  /// Throws DamagedError for a file that must be JSON and is not. Others of that extension may be JSON Lines.
  bool is_whole_json(const SaveFile& file) {
    const std::string name = base_name(file.name);
    if (!name.ends_with(".json") || name.starts_with('.') || file.size > limits::kHeaderBytes) return false;
    const std::string path = save_.path_of(file.name);
    try {
      with_context(path, [&] { parse_json(fs_.read(path)); });
    } catch (const DamagedError&) {
      if (defines_model(name) || marks_save(name) || contains(name, "config")) throw;
      return false;
    }
    found_.bytes += file.size;
    return true;
  }

  /// So that a bad sector shows.
  void read_through(const std::string& path) {
    const SourcePtr file = fs_.open(path);
    std::string block(kBlockBytes, '\0');
    for_each_block(file->size(), kBlockBytes, [&](std::uint64_t offset, std::size_t size) {
      file->read(offset, std::as_writable_bytes(std::span(block.data(), size)));
      context_.progress(offset + size, file->size());
    });
    found_.bytes += file->size();
  }

  void read_tensors(const Checkpoint& checkpoint, bool is_model) {
    done_.insert(checkpoint.files.begin(), checkpoint.files.end());
    // A SavedModel's graph is a part of it too.
    if (checkpoint.origin) with_context(checkpoint.path, [&] { checkpoint.origin->describe(); });
    const auto scans = scan(checkpoint, {.keep_going = true}, context_);
    found_.tensors += scans.size();
    found_.warnings.insert(found_.warnings.end(), checkpoint.warnings.begin(), checkpoint.warnings.end());
    std::size_t quantised = 0;
    for (std::size_t i = 0; i < scans.size(); ++i) {
      const Tensor& tensor = checkpoint.tensors[i];
      found_.bytes += tensor.source->size();
      if (kind_of(tensor.dtype) == DTypeKind::kQuantised && !can_widen(tensor.dtype)) ++quantised;
      if (scans[i].damage.empty()) {
        judge_values(checkpoint, tensor, scans[i].statistics, is_model);
      } else {
        found_.damage.push_back(first_line_of(scans[i].damage));
      }
    }
    if (!std::ranges::all_of(checkpoint.tensors, &Tensor::checksummed)) {
      note_unchecked(text("checked structure only: no checksums are stored ({}), so a changed value would go unnoticed",
                          checkpoint.description));
    }
    if (quantised > 0)
      note_unchecked(text("the values of {} were not checked for NaN", count_of(quantised, "quantised tensor")));
  }

  void judge_values(const Checkpoint& checkpoint, const Tensor& tensor, const Statistics& seen, bool is_model) {
    const std::uint64_t infinities = seen.positive_infinity + seen.negative_infinity;
    if (seen.nan + infinities == 0) return;
    const std::string place = save_.is_folder && save_.files.size() > 1 ? checkpoint.path + ": " : "";
    const std::string line =
        text("{}tensor {} holds {} NaN and {} infinite values", place, quote(tensor.name), seen.nan, infinities);
    // Masks hold minus infinity on purpose, and a scheduler's best score so far starts out infinite.
    const bool is_trained = tensor.role == Role::kOptimizer || (tensor.role == Role::kModel && is_model);
    if (is_trained && seen.nan + seen.positive_infinity > 0) {
      found_.not_finite.push_back(line);
    } else if (tensor.role != Role::kOther || seen.nan > 0 || tensor.count() > 1) {
      found_.warnings.push_back(line);
    }
    if (is_model && tensor.role == Role::kModel && seen.nan > 0) found_.weights_have_nan = true;
    if (tensor.role == Role::kOptimizer && seen.nan > 0) found_.optimizer_has_nan = true;
  }

  void note_unchecked(const std::string& line) {
    if (std::ranges::count(found_.unchecked, line) == 0) found_.unchecked.push_back(line);
  }

  const Save& save_;
  const Context& context_;
  FileSystem& fs_;
  Examination found_;
  std::set<std::string> done_;
};

}  // namespace

Examination examine(const Save& save, const Context& context) { return Examiner(save, context).examine(); }

Save only_part(Save save, const std::string& name) {
  if (name.empty() || save.parts.empty()) return save;
  const Part part = *choose_part(save, name, Purpose::kLook, {}).part;
  save.parts = {part};
  std::erase_if(save.files, [&](const SaveFile& file) { return file.part != part.name; });
  return save;
}

bool is_in_known_form(FileSystem& fs, const Save& save, const SaveFile& file) {
  try {
    return headers_if_known(fs, save, file).has_value();
  } catch (const DamagedError&) {
    return true;
  }
}

void check_state_headers(FileSystem& fs, const Save& save) {
  for (const SaveFile& file : save.files) {
    if (file.kind == FileKind::kState) headers_if_known(fs, save, file);
  }
}

std::optional<Checkpoint> check_piece_headers(FileSystem& fs, const Save& save, const Part& part) {
  std::optional<Checkpoint> first;
  for (const SaveFile& file : save.files) {
    if (file.kind != FileKind::kModel || file.part != part.name) continue;
    std::optional<Checkpoint> piece = headers_if_known(fs, save, file);
    if (file.name == part.file) first = std::move(piece);
  }
  return first;
}

}  // namespace tensorkeep
