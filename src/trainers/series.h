#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "trainers/numbered_name.h"

// Which of a folder's names make up a run.

namespace tensorkeep {

/// Names by their NumberedName::series.
using SeriesMap = std::map<std::string, std::vector<NumberedName>>;

inline bool is_lone(const SeriesMap::value_type& series) { return series.second.size() == 1; }

bool is_average(std::string_view name);
/// "best.pt" or "last.pt": a name that the trainer writes again and again, often for a save that has another too.
bool is_alias(std::string_view name);
bool is_best_alias(std::string_view name);

/// Whether a word in a series' name says that a number counts saves.
bool has_counter_word(std::string_view series);
/// For a lone file. "net_11.pth" may be what is left of a run; the numbers in "sd-v1-4.ckpt" name a model.
bool may_count(std::string_view series);
/// Whether the numbers tell models apart, not saves: "resnet-18.pth" and "resnet-50.pth". May open the files.
bool names_models(FileSystem& fs, const std::string& folder, const SeriesMap::value_type& series);

/// The series with its whole numbers filled in: the same for two saves of one step that differ only in their scores.
std::string save_of(const NumberedName& name);
/// In "epoch3-lr0.01.pt" the rate may follow a schedule. It does if no epoch has two rates.
void join_scheduled_rates(SeriesMap& all);

/// Throws Error, asking for --pattern.
[[noreturn]] void refuse_several_series(const std::string& folder, const SeriesMap& all);
/// Throws Error unless the names say in which order one training saved them.
void require_clear_order(const std::string& folder, const SeriesMap::value_type& series);

}  // namespace tensorkeep
