#include "formats/step_names.h"

#include <algorithm>

#include "containers/json.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Nothing unless it is spelled as we spell it: digits alone, with zeros before it only up to `width`.
std::optional<std::int64_t> padded_number(std::string_view digits, std::size_t width) {
  if (digits.size() < width || (digits.size() > width && digits[0] == '0')) return std::nullopt;
  if (!std::ranges::all_of(digits, [](char c) { return c >= '0' && c <= '9'; })) return std::nullopt;
  return parse_int(digits);
}

}  // namespace

std::string Attempt::name() const { return text("step-{:09}-{}-{}", step, writer, number); }

std::optional<Attempt> parse_attempt(std::string_view name) {
  constexpr std::string_view kStart = "step-";
  constexpr std::size_t kStepDigits = 9;
  constexpr std::size_t kTokenSize = 8;
  const std::size_t step_end = name.find('-', kStart.size());
  if (!name.starts_with(kStart) || step_end == std::string_view::npos || name.rfind('-') != step_end + 1 + kTokenSize)
    return std::nullopt;
  const auto step = padded_number(name.substr(kStart.size(), step_end - kStart.size()), kStepDigits);
  const std::string_view writer = name.substr(step_end + 1, kTokenSize);
  const auto number = padded_number(name.substr(step_end + kTokenSize + 2), 1);
  const auto is_hex = [](char c) { return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f'); };
  if (!step || !number || !std::ranges::all_of(writer, is_hex)) return std::nullopt;
  return Attempt{*step, std::string(writer), *number};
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
