#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace tensorkeep {

/// Scores or features: a row for each frame or hypothesis.
struct Matrix {
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<float> values;

  Matrix() = default;
  Matrix(std::size_t row_count, std::size_t column_count) { resize(row_count, column_count); }

  void resize(std::size_t row_count, std::size_t column_count) {
    rows = row_count;
    columns = column_count;
    values.resize(rows * columns);
  }
  std::span<float> operator[](std::size_t row) { return {values.data() + row * columns, columns}; }
  std::span<const float> operator[](std::size_t row) const { return {values.data() + row * columns, columns}; }
};

}  // namespace tensorkeep
