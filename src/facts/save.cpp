#include "facts/save.h"

#include <array>

#include "io/paths.h"

namespace tensorkeep {

std::string_view name_of(FileKind kind) {
  constexpr std::array kNames = {"model", "state", "side", "unknown"};
  return kNames[static_cast<std::size_t>(kind)];
}

std::string Save::path_of(std::string_view name) const { return join_path(folder, name); }

const Part* Save::find_part(std::string_view name) const {
  const auto found = std::ranges::find(parts, name, &Part::name);
  return found == parts.end() ? nullptr : &*found;
}

const SaveFile* Save::find_file(std::string_view name) const {
  const auto found = std::ranges::find(files, name, &SaveFile::name);
  return found == files.end() ? nullptr : &*found;
}

std::vector<std::string> Save::part_names() const {
  std::vector<std::string> names;
  names.reserve(parts.size());
  for (const Part& part : parts) names.push_back(part.name);
  return names;
}

}  // namespace tensorkeep
