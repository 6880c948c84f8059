#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorkeep {

/// What a fact rests on, from weakest to strongest.
enum class Evidence : std::uint8_t {
  kGuessed,  ///< A name suggests it.
  kChecked,  ///< The content bears it out.
  kStated,   ///< A record says so, or the user does.
};

inline std::string_view name_of(Evidence evidence) {
  if (evidence == Evidence::kGuessed) return "guessed";
  return evidence == Evidence::kChecked ? "checked" : "stated";
}

/// Why something was taken so, for the user: {kStated, "model.safetensors.index.json lists it"}.
struct Reason {
  Evidence evidence = Evidence::kGuessed;
  std::string text;
};

}  // namespace tensorkeep
