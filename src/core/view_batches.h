#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// Makes the views of one file. To read a column of a matrix is to read all of the matrix, so such views are gathered
/// in batches with those that were made next to them, and kept until they have been read. All the views of one
/// ViewBatches keep at most 96 MiB. They may outlive it.
class ViewBatches {
 public:
  ViewBatches();

  /// As the free function strided().
  SourcePtr strided(const SourcePtr& storage, std::size_t element_size, const Shape& shape, const Shape& strides,
                    std::int64_t offset = 0);

 private:
  class Batches;
  class BatchedView;

  std::shared_ptr<Batches> batches_;
};

}  // namespace tensorkeep
