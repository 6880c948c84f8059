#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "conventions/numbered_name.h"

// What the names in a run's folder suggest. A `series` is a name with "#" for its numbers: "epoch_#.pt".

namespace tensorkeep {

/// Still being written under another name: "tmp-checkpoint-500", "model.pt.part".
bool is_partial_name(std::string_view name);
/// For names without a checkpoint's extension: "checkpoint-500" and "1000" as folders, "checkpoint_30" as a file.
bool may_name_save_folder(std::string_view name);
bool may_name_save_file(std::string_view name);
/// The file that says that a save is unfinished for as long as it exists, as NeMo's "epoch=3-unfinished" does.
std::string unfinished_marker_of(std::string_view name);

bool is_average(std::string_view name);
/// "best.pt", "last.pt" or a bare "checkpoint.pth": a name that the trainer writes again and again, often for a save
/// that has another too.
bool is_alias(std::string_view name);
bool is_best_alias(std::string_view name);

/// A subfolder in which a run keeps its saves: "checkpoints", "weights".
bool names_folder_of_saves(std::string_view name);
/// A subfolder that stands for one of a logger's runs, or for all: "version_3", "lightning_logs".
bool names_logger_folder(std::string_view name);
/// The small files that name a run's latest save.
std::span<const std::string_view> tracker_names();

/// The number in the name of a save that is plainly one: 500 for "checkpoint-500" or "epoch=500.ckpt".
std::optional<std::int64_t> plain_save_number(std::string_view name);
/// The words that say which model a series is of: {"g"} for both "G_epoch#.pt" and "G_optimizer_#.pt".
std::set<std::string> model_words_of(std::string_view series);
/// Whether a word in a series' name suggests that a number counts saves. Enough to list them, not to delete them.
bool has_counter_word(std::string_view series);
/// Whether its words leave no doubt that the number is no width, depth or shard: "step_#", but not "model_#".
bool has_progress_word(std::string_view series);
/// For a lone file. "net_11.pth" may be what is left of a run; the numbers in "sd-v1-4.ckpt" name a model.
bool may_count(std::string_view series);
/// The sizes in which well-known networks are published, counts of parameters, and torchvision's checksums.
bool is_published_name(std::string_view name);
/// Whether the order rests on dates such as "02-03-2025", which may give the day or the month first.
bool has_unclear_dates(const std::vector<NumberedName>& series);
/// "lr0.01" for "epoch#-lr0.01.pt": a learning rate after the counter, which may follow a schedule. Else empty.
std::string_view rate_after_counter(std::string_view series);

}  // namespace tensorkeep
