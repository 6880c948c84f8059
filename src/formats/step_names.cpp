#include "formats/step_names.h"

#include <algorithm>

#include "containers/json.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

std::string Attempt::name() const { return text("step-{:09}-{}-{}", step, writer, number); }

std::optional<Attempt> parse_attempt(std::string_view name) {
  constexpr std::size_t kTokenSize = 8;
  if (!name.starts_with("step-")) return std::nullopt;
  const auto fields = split(name, '-');
  if (fields.size() != 4 || fields[2].size() != kTokenSize ||
      fields[2].find_first_not_of("0123456789abcdef") != std::string_view::npos)
    return std::nullopt;
  const Attempt attempt{parse_int(fields[1]).value_or(0), std::string(fields[2]), parse_int(fields[3]).value_or(0)};
  return attempt.name() == name ? std::optional(attempt) : std::nullopt;
}

std::string rank_file_prefix(int rank) { return text("rank-{:05}.", rank); }

std::string rank_file_name(int rank, std::string_view stem) {
  return text("{}{}.safetensors", rank_file_prefix(rank), stem);
}

bool is_rank_file(std::string_view name) { return name.starts_with("rank-") && name.ends_with(".safetensors"); }

void check_side_file_name(std::string_view name) {
  const auto components = split(name, '/');
  const auto is_unfit = [](std::string_view component) { return component.empty() || component.starts_with('.'); };
  if (std::ranges::any_of(components, is_unfit) || !is_utf8(name) || printable(name) != name || contains(name, "\\"))
    fail("{} cannot name a side file\n  hint: give a path within the step, with no part that is hidden", quote(name));
  const std::string top = lower(components[0]);
  if (top == kManifestName || top == kStateRemovedMarker || is_rank_file(top))
    fail("{} cannot name a side file, as the step has such a file of its own", quote(name));
}

}  // namespace tensorkeep
