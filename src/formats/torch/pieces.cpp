#include "formats/torch/pieces.h"

#include "conventions/roles.h"
#include "formats/format.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {

std::string sample_of(const Source& copy) {
  constexpr std::uint64_t kEach = 4096;
  if (copy.size() <= 3 * kEach) return read_range(copy, 0, copy.size());
  const std::uint64_t last = copy.size() - kEach;
  return read_range(copy, 0, kEach) + read_range(copy, last / 2, kEach) + read_range(copy, last, kEach);
}

SourcePtr one_of_equal_copies(std::vector<SourcePtr> copies) {
  if (copies.size() == 1) return copies.front();
  const std::uint64_t size = copies.front()->size();
  return deferred_source(size, [copies = std::move(copies)] {
    const std::string first = sample_of(*copies.front());
    for (const SourcePtr& other : std::span(copies).subspan(1)) {
      if (sample_of(*other) != first)
        fail("the ranks hold different values for it, and nothing says how they join\n  hint: --drop leaves it out");
    }
    return copies.front();
  });
}

Checkpoint finish_joining(Checkpoint joined, FileSystem& fs) {
  for (Tensor& tensor : joined.tensors) static_cast<TensorFacts&>(tensor) = {};
  assign_roles(joined);
  finish_reading(joined, fs);
  return joined;
}

}  // namespace tensorkeep::torch
