#include "tensorkeep/core/observer.h"

#include <utility>

#include "tensorkeep/core/text.h"

namespace tensorkeep {

void Observer::tally(std::string action, std::string kind, std::vector<std::string> names) const {
  if (names.empty()) return;
  if (on_tally) return on_tally({std::move(action), std::move(kind), std::move(names)});
  note(text("{} {}: {}", count_of(names.size(), kind), action, some_of(names)));
}

}  // namespace tensorkeep
