#include "tensorkeep/facts/listing.h"

#include <array>
#include <chrono>

#include "tensorkeep/core/text.h"

namespace tensorkeep {

std::string_view name_of(State state) {
  constexpr std::array kNames = {"unchecked", "complete",   "incomplete", "leftover", "abandoned",
                                 "removed",   "unreadable", "missing",    "logged"};
  return kNames[static_cast<std::size_t>(state)];
}

std::string_view name_of(Mode mode) { return mode == Mode::kMin ? "min" : "max"; }

std::string_view name_of(Counts counts) {
  constexpr std::array kNames = {"unknown", "steps", "epochs", "saves", "place"};
  return kNames[static_cast<std::size_t>(counts)];
}

Mode parse_mode(std::string_view name) {
  if (name != "min" && name != "max") fail("the mode must be \"min\" or \"max\", not {}", quote(name));
  return name == "min" ? Mode::kMin : Mode::kMax;
}

Entry* Listing::find(std::string_view name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found == entries.end() ? nullptr : &*found;
}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace tensorkeep
