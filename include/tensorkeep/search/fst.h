#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {

/// A decoding graph in the tropical semiring. Input label i + 1 is column i of the scores, and 0 is epsilon.
class Fst {
 public:
  struct Arc {
    std::int32_t input;
    std::int32_t output;
    float cost;
    std::int32_t next;
  };

  /// From OpenFst's vector or const file with standard arcs, gzipped or not. Throws DamagedError.
  /// The words come from `words_path`; if that is empty, from the file's own table.
  Fst(FileSystem& fs, const std::string& path, const std::string& words_path);

  std::int32_t start() const { return start_; }
  std::size_t states() const { return finals_.size(); }
  /// Infinity where the state is not final.
  float final_cost(std::int32_t state) const { return finals_[state]; }
  std::span<const Arc> epsilon_arcs(std::int32_t state) const { return between(2 * static_cast<std::size_t>(state)); }
  std::span<const Arc> label_arcs(std::int32_t state) const { return between(2 * static_cast<std::size_t>(state) + 1); }
  const std::string& word(std::int32_t output) const { return words_[output]; }

  /// Throws MismatchError unless it fits scores of this width, and its words are not the labels of `vocabulary`.
  void require_fit(std::size_t width, const Vocabulary& vocabulary) const;

 private:
  void read(SourcePtr file);
  void add_state(float final_cost, std::string_view arcs);
  std::span<const Arc> between(std::size_t i) const {
    return {arcs_.data() + bounds_[i], arcs_.data() + bounds_[i + 1]};
  }

  std::string path_;
  std::string words_path_;
  std::int32_t start_ = 0;
  std::vector<float> finals_;
  std::vector<Arc> arcs_;
  /// For each state, where its epsilon arcs start, and where the others do.
  std::vector<std::size_t> bounds_{0};
  std::vector<std::string> words_;
};

}  // namespace tensorkeep
